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
          and on (hostname, gpu, GPU_I_ID) max_over_time(DCGM_FI_PROF_SM_ACTIVE[10m]) < 0.001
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

      - alert: GpuHistoryNotWritten
        expr: gpuyard_history_unwritten_seconds > 0 or gpuyard_history_stuck_files > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The usage history on {{ $labels.hostname }} cannot be written or pruned
          description: The exporter's log gives the cause. Unwritten hours are lost if it stops.

      - alert: GpuPodsUnknown
        expr: gpuyard_kubelet_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The kubelet on {{ $labels.hostname }} does not say which pods hold the GPUs
          description: The exporter's log gives the cause.

  - name: gpuyard-health
    rules:
      - alert: GpuXid
        expr: |
          min by (hostname, gpu, GPU_I_ID, xid, action) (
            gpuyard_xid_age_seconds{action=~"reset-gpu|reboot|inspect"}
          ) < 900
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} had Xid {{ $labels.xid }}
          description: gpuyard status on the node says what to do.

      - alert: GpuXidStoppedAJob
        expr: |
          min by (hostname, gpu, GPU_I_ID, xid, action) (
            gpuyard_xid_age_seconds{action=~"restart-job"}
          ) < 900
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} had Xid {{ $labels.xid }}
          description: Restart the job. If other jobs meet it too, suspect the GPU.

      - alert: GpuNeedsReset
        expr: max by (hostname, gpu) (gpuyard_gpu_ailments{kind="needs-reset"})
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} needs a reset or a reboot
          description: gpuyard doctor on the node says which.

      - alert: GpuRowRemapFailed
        expr: max by (hostname, gpu) (gpuyard_gpu_ailments{kind="remap-failed"})
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} cannot replace its bad memory
          description: Take it out of service, and ask its vendor to replace it.

      - alert: GpuRowRemapPending
        expr: max by (hostname, gpu) (gpuyard_gpu_ailments{kind="remap-pending"})
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} has bad memory that waits to be replaced
          description: Reset it when its jobs have ended.

      - alert: GpuUncorrectableEcc
        expr: max by (hostname, gpu) (increase(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} had an uncorrectable memory error
          description: Run again the jobs that were on it.

      - alert: GpuTooHot
        expr: max by (hostname, gpu) (rate(DCGM_FI_DEV_THERMAL_VIOLATION[5m])) / 1e9 > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} is slowed by heat
          description: Check its cooling.

      - alert: GpuHardwareSlowdown
        expr: max by (hostname, gpu) (DCGM_FI_DEV_CLOCKS_EVENT_REASONS) % 16 >= 8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} is slowed by its hardware
          description: Check its cooling and power supply.

      - alert: GpuPowerCapped
        expr: max by (hostname, gpu) (rate(DCGM_FI_DEV_POWER_VIOLATION[5m])) / 1e9 > 0.9
        for: 1h
        labels: {severity: info}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.hostname }} is held at its power limit
          description: That is usual under dense arithmetic. Otherwise check the limit.

      - alert: GpuNvlinkErrors
        expr: |
          max by (hostname, gpu) (
            increase(DCGM_FI_DEV_NVLINK_ERROR_DL_RECOVERY[15m]) > 0
            or increase(DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL[15m]) > 0
            or increase(DCGM_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS[15m]) > 0
          )
        labels: {severity: warning}
        annotations:
          summary: An NVLink of GPU {{ $labels.gpu }} on {{ $labels.hostname }} had to recover
          description: nvidia-smi nvlink -e on the node names the link.

      - alert: GpuPcieReplays
        expr: max by (hostname, gpu) (increase(DCGM_FI_DEV_PCIE_REPLAY_COUNTER[10m])) > 80
        labels: {severity: warning}
        annotations:
          summary: The PCIe link of GPU {{ $labels.gpu }} on {{ $labels.hostname }} repeats its packets
          description: Reseat the card, and check its riser.
