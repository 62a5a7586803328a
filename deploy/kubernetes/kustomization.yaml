apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, config.yaml, agent.yaml]
images:
  - name: gpuyard
    newName: gpuyard  # where you pushed the image
    newTag: latest
