# Alert rules for the metrics of `gpuyard serve`. Add this file to Prometheus's rule_files.
groups:
  - name: gpuyard
    rules:
      - alert: GpuBusyButNarrow
        expr: |
          avg_over_time(DCGM_FI_PROF_GR_ENGINE_ACTIVE[10m]) > 0.8
          and avg_over_time(DCGM_FI_PROF_SM_ACTIVE[10m]) < 0.3
          and DCGM_FI_PROF_SM_ACTIVE
        for: 30m
        labels: {severity: info}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} is busy on few SMs
          description: Raise the batch size, or size a slice with gpuyard profile.

      - alert: GpuHeldButIdle
        expr: |
          gpuyard_device_processes > 0
          and ignoring (DCGM_FI_DRIVER_VERSION) max_over_time(DCGM_FI_PROF_SM_ACTIVE[10m]) < 0.001
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} holds GPU {{ $labels.gpu }} on {{ $labels.hostname }} and runs nothing"
          description: gpuyard status on the node names the process.

      - alert: MigModePending
        expr: gpuyard_mig_mode_pending == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} waits for a reset to change MIG mode
          description: gpuyard doctor on the node names what holds it.

      - alert: GpuNotMeasured
        expr: gpuyard_healthy == 0 or gpuyard_gpu_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A GPU, the driver or DCGM on {{ $labels.hostname }} does not answer
          description: The exporter's /health and gpuyard doctor give the cause.
