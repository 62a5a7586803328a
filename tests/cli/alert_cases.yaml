rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  # GPU 0 is narrow, GPU 1 is well used, GPU 2 is held and idle, GPU 3 is free.
  - interval: 1m
    input_series:
      - {series: 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="0",hostname="n1"}', values: 0.99x90}
      - {series: 'DCGM_FI_PROF_SM_ACTIVE{gpu="0",hostname="n1"}', values: 0.19x90}
      - {series: 'gpuyard_device_processes{gpu="0",hostname="n1"}', values: 1x90}
      - {series: 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="1",hostname="n1"}', values: 0.99x90}
      - {series: 'DCGM_FI_PROF_SM_ACTIVE{gpu="1",hostname="n1"}', values: 0.9x90}
      - series: 'DCGM_FI_PROF_SM_ACTIVE{gpu="2",hostname="n1",user="u1",DCGM_FI_DRIVER_VERSION="580"}'
        values: 0x90
      - {series: 'gpuyard_device_processes{gpu="2",hostname="n1",user="u1"}', values: 1x90}
      - {series: 'DCGM_FI_PROF_SM_ACTIVE{gpu="3",hostname="n1"}', values: 0x90}
      - {series: 'gpuyard_device_processes{gpu="3",hostname="n1"}', values: 0x90}
      - {series: 'gpuyard_mig_mode_pending{gpu="2",hostname="n1"}', values: 0x90}
      - {series: 'gpuyard_mig_mode_pending{gpu="3",hostname="n1"}', values: 1x90}
      - {series: 'gpuyard_healthy{hostname="n1"}', values: 1x90}
      - {series: 'gpuyard_healthy{hostname="n2"}', values: 0x90}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuBusyButNarrow}
      - eval_time: 40m
        alertname: GpuBusyButNarrow
        exp_alerts:
          - exp_labels: {severity: info, gpu: "0", hostname: n1}
            exp_annotations:
              summary: GPU 0 on n1 is busy on few SMs
              description: Raise the batch size, or size a slice with gpuyard profile.
      - eval_time: 70m
        alertname: GpuHeldButIdle
        exp_alerts:
          - exp_labels: {severity: warning, gpu: "2", hostname: n1, user: u1}
            exp_annotations:
              summary: u1 holds GPU 2 on n1 and runs nothing
              description: gpuyard status on the node names the process.
      - eval_time: 15m
        alertname: MigModePending
        exp_alerts:
          - exp_labels: {severity: warning, gpu: "3", hostname: n1}
            exp_annotations:
              summary: GPU 3 on n1 waits for a reset to change MIG mode
              description: gpuyard doctor on the node names what holds it.
      - eval_time: 10m
        alertname: GpuNotMeasured
        exp_alerts:
          - exp_labels: {severity: critical, hostname: n2}
            exp_annotations:
              summary: A GPU, the driver or DCGM on n2 does not answer
              description: The exporter's /health and gpuyard doctor give the cause.
