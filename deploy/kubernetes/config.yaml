# Portable names suit every GPU with seven slices. `gpuyard mig generate-config` writes the
# standard set for a node, and any mig-parted config works here.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuyard-mig-config, namespace: gpuyard}
data:
  config.yaml: |
    version: v1
    mig-configs:
      all-disabled:
        - {devices: all, mig-enabled: false}
      all-1g:
        - {devices: all, mig-enabled: true, mig-devices: {1g: 7}}
      all-2g:
        - {devices: all, mig-enabled: true, mig-devices: {2g: 3}}
      all-3g:
        - {devices: all, mig-enabled: true, mig-devices: {3g: 2}}
      all-balanced:
        - {devices: all, mig-enabled: true, mig-devices: {1g: 2, 2g: 1, 3g: 1}}
