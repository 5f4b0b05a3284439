# One unstall for a team, at http://unstall:8484/v1. Set the image and the upstream, then `kubectl apply -k`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

images:
  - name: unstall
    newName: registry.example.com/unstall # Where you pushed your build of the Dockerfile.
    newTag: 0.1.0

# A change here changes the map's name, and so restarts the pods one by one.
configMapGenerator:
  - name: unstall
    literals:
      - UNSTALL_UPSTREAM=http://gateway:4000
      - UNSTALL_MODE=recover
      - UNSTALL_ADMIN_PORT=8485
      - UNSTALL_ADD_FORWARDED=true
      # deployment.yaml's termination period and memory limit follow from these three.
      - UNSTALL_DRAIN_DELAY=10
      - UNSTALL_SHUTDOWN_GRACE=600
      - UNSTALL_MAX_HELD_TOTAL_BYTES=224MB

labels:
  - pairs:
      app.kubernetes.io/name: unstall
    includeSelectors: true

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
