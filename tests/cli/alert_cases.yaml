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

  # GPU 0 is well. Each of the others has one thing wrong.
  - interval: 1m
    input_series:
      - {series: 'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{gpu="0"}', values: 2x90}
      - {series: 'DCGM_FI_DEV_THERMAL_VIOLATION{gpu="0"}', values: 9000000000x90}
      - {series: 'DCGM_FI_DEV_POWER_VIOLATION{gpu="0"}', values: 0+30000000000x90}
      - {series: 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS{gpu="0"}', values: 20x90}
      - {series: 'DCGM_FI_DEV_NVLINK_ERROR_DL_RECOVERY{gpu="0"}', values: 3x90}
      - {series: 'DCGM_FI_DEV_PCIE_REPLAY_COUNTER{gpu="0"}', values: 0+1x90}
      - {series: 'gpuyard_xid_age_seconds{gpu="0",xid="43",action="none"}', values: 5x90}
      - {series: 'gpuyard_xid_age_seconds{gpu="0",xid="95",action="reset-gpu"}', values: 0+60x90}
      - {series: 'gpuyard_xid_age_seconds{gpu="1",xid="31",action="restart-job"}', values: 5x90}
      - {series: 'gpuyard_gpu_ailments{gpu="2",kind="remap-failed"}', values: 1x90}
      - {series: 'gpuyard_gpu_ailments{gpu="3",kind="remap-pending"}', values: 1x90}
      - {series: 'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{gpu="4"}', values: 0x75 1x15}
      - {series: 'DCGM_FI_DEV_THERMAL_VIOLATION{gpu="5"}', values: 0+6000000000x90}
      - {series: 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS{gpu="6"}', values: 72x90}
      - {series: 'DCGM_FI_DEV_POWER_VIOLATION{gpu="7"}', values: 0+59000000000x90}
      - {series: 'DCGM_FI_DEV_NVLINK_ERROR_DL_RECOVERY{gpu="8"}', values: 0x75 1x15}
      - {series: 'DCGM_FI_DEV_PCIE_REPLAY_COUNTER{gpu="9"}', values: 0+20x90}
      - {series: 'gpuyard_kubelet_up{hostname="n1"}', values: 0x90}
    promql_expr_test:
      - expr: sum by (alertname, gpu) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="GpuXidStoppedAJob",gpu="1"}', value: 1}
          - {labels: '{alertname="GpuRowRemapFailed",gpu="2"}', value: 1}
          - {labels: '{alertname="GpuRowRemapPending",gpu="3"}', value: 1}
          - {labels: '{alertname="GpuUncorrectableEcc",gpu="4"}', value: 1}
          - {labels: '{alertname="GpuTooHot",gpu="5"}', value: 1}
          - {labels: '{alertname="GpuHardwareSlowdown",gpu="6"}', value: 1}
          - {labels: '{alertname="GpuPowerCapped",gpu="7"}', value: 1}
          - {labels: '{alertname="GpuNvlinkErrors",gpu="8"}', value: 1}
          - {labels: '{alertname="GpuPcieReplays",gpu="9"}', value: 1}
          - {labels: '{alertname="GpuPodsUnknown"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'gpuyard_history_unwritten_seconds{hostname="n1"}', values: 0+60x20}
      - {series: 'gpuyard_history_unwritten_seconds{hostname="n2"}', values: 0x20}
      - {series: 'gpuyard_history_stuck_files{hostname="n2"}', values: 0x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: GpuHistoryNotWritten
        exp_alerts:
          - exp_labels: {severity: warning, hostname: n1}
            exp_annotations:
              summary: The usage history on n1 cannot be written or pruned
              description: The exporter's log gives the cause. Unwritten hours are lost if it stops.
