# Leave this out if you have a Prefect server, or Prefect Cloud.
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefect-server, namespace: greenroom}
spec:
  replicas: 1
  # Two at once would each run the automations.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: prefect-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefect-server}
    spec:
      automountServiceAccountToken: false
      # The Service of this name would set PREFECT_SERVER_PORT and its like.
      enableServiceLinks: false
      securityContext: {fsGroup: 1000}
      volumes:
        - {name: ui, emptyDir: {}}
        - {name: home, persistentVolumeClaim: {claimName: prefect-server}}
      containers:
        - name: server
          image: greenroom:latest
          command: [prefect, server, start, --host=0.0.0.0, --port=8080]
          env:
            - name: PREFECT_SERVER_DATABASE_CONNECTION_URL
              valueFrom: {secretKeyRef: {name: prefect-server, key: DATABASE_URL}}
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: greenroom-tokens, key: PREFECT_API_AUTH_STRING}}
            # Leases in memory would be forgotten at a restart, and the slots that they hold taken for ever.
            - name: PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE
              value: prefect.server.concurrency.lease_storage.filesystem
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            # It copies its pages when it starts, by default to a folder that only root may write to.
            - {name: PREFECT_SERVER_UI_STATIC_DIRECTORY, value: /var/cache/prefect-ui}
          volumeMounts:
            - {name: ui, mountPath: /var/cache/prefect-ui}
            - {name: home, mountPath: /home/greenroom/.prefect}
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            httpGet: {path: /api/health, port: 8080}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata: {name: prefect-server, namespace: greenroom}
spec:
  selector: {app.kubernetes.io/name: prefect-server}
  ports: [{name: http, port: 4200, targetPort: http}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: prefect-server, namespace: greenroom}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
