# Each flow run is a Job of its own (work-pool.json), so restarting this disturbs none.
apiVersion: apps/v1
kind: Deployment
metadata: {name: greenroom-worker, namespace: greenroom}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: greenroom-worker}
    spec:
      serviceAccountName: greenroom-worker
      enableServiceLinks: false
      containers:
        - name: worker
          image: greenroom:latest
          command: [prefect, worker, start, --pool=greenroom, --type=kubernetes, --no-create-pool-if-not-found]
          env:
            - name: PREFECT_API_URL
              valueFrom: {secretKeyRef: {name: greenroom-platform, key: PREFECT_API_URL}}
            - name: PREFECT_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: greenroom-tokens, key: PREFECT_API_AUTH_STRING, optional: true}}
            - name: PREFECT_API_KEY
              valueFrom: {secretKeyRef: {name: greenroom-tokens, key: PREFECT_API_KEY, optional: true}}
            - {name: PREFECT_WORKER_QUERY_SECONDS, value: "2"}
            # Or it watches the whole cluster, which its role does not allow.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Or it writes these two secrets into each Job.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: greenroom-tokens}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_NAME, value: greenroom-tokens}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_KEY, value: PREFECT_API_KEY}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
