# inference-pool.yaml is left out, because it needs CRDs that a cluster may lack.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml, autoscaler.yaml]
images:
  # No image is published: build one, push it, and name it here.
  - name: slabserve
    newName: registry.example.com/slabserve
    newTag: cuda
