apiVersion: apps/v1
kind: Deployment
metadata: {name: greenroom-gateway, namespace: greenroom}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: greenroom-gateway, greenroom/client: "true"}
    spec:
      # Its pages run preflight and deactivate services.
      serviceAccountName: greenroom-flows
      enableServiceLinks: false
      containers:
        - name: gateway
          image: greenroom:latest
          command: [greenroom, gateway, --host=0.0.0.0, --port=8080]
          envFrom:
            - secretRef: {name: greenroom-platform}
            - secretRef: {name: greenroom-gateway}
            - secretRef: {name: greenroom-tokens, optional: true}
            - secretRef: {name: greenroom-s3, optional: true}
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            httpGet: {path: /health, port: 8080}
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata: {name: greenroom-gateway, namespace: greenroom}
spec:
  selector: {app.kubernetes.io/name: greenroom-gateway}
  ports: [{name: http, port: 80, targetPort: http}]
