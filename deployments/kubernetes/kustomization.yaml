# kubectl apply -k deployments/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: greenroom
resources: [rbac.yaml, network-policy.yaml, prefect-server.yaml, gateway.yaml, worker.yaml]
images:
  - name: greenroom
    newName: registry.example.com/greenroom
    newTag: 0.1.0
