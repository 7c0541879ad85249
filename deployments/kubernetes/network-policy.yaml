# Beside a service's key: only flow runs and the gateway may reach it. To let Prometheus
# or an application in, add it under `from`. This needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: greenroom-services, namespace: greenroom}
spec:
  podSelector:
    matchExpressions: [{key: greenroom/role, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {greenroom/client: "true"}}
      ports: [{port: 8080}]
