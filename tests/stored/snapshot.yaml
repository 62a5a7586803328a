# A snapshot of lab (simulated)
version: v1
name: lab
driver: 580.178.04
cuda: 13000
gpus:
- model: model-0
  uuid: GPU-35d4ef93-ede6-5ac3-b1b6-9b63247c9125
  pci_bus_id: '00000000:07:00.0'
  mig: true
  instances:
  - {profile: 2g.12gb, start: 2, busy: true}
models:
  model-0:
    name: NVIDIA A30
    pci_device_ids: [548868318]
    capability: [8, 0]
    memory_mib: 24576
    sm_count: 56
    max_clock_mhz: 1440
    memory_clock_mhz: 1215
    power_limit_w: 165
    pcie_generation: 4
    profiles:
    - name: 1g.6gb
      id: 14
      index: 0
      slices: 1
      sm_count: 14
      memory_bytes: 6241124352
      max_instances: 4
      starts: [0, 1, 2, 3]
      size: 1
    - name: 1g.6gb+me
      id: 21
      index: 7
      slices: 1
      sm_count: 14
      memory_bytes: 6241124352
      max_instances: 1
      starts: [0, 1, 2, 3]
      size: 1
    - name: 2g.12gb
      id: 5
      index: 1
      slices: 2
      sm_count: 28
      memory_bytes: 12549357568
      max_instances: 2
      starts: [0, 2]
      size: 2
    - name: 2g.12gb+me
      id: 6
      index: 8
      slices: 2
      sm_count: 28
      memory_bytes: 12549357568
      max_instances: 1
      starts: [0, 2]
      size: 2
    - name: 4g.24gb
      id: 0
      index: 3
      slices: 4
      sm_count: 56
      memory_bytes: 25165824000
      max_instances: 1
      starts: [0]
      size: 4
simulated: true
topology: |2
        GPU0  CPU Affinity  NUMA Affinity
  GPU0  X     N/A           N/A
