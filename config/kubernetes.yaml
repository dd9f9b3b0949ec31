# slacktide beside an app, which connects to 127.0.0.1:6380. Needs Kubernetes 1.29 or later.
#   kubectl exec app-0 -c slacktide -- slacktide purge --prefix dead:
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: app
spec:
  serviceName: app
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      # As an init container that keeps running, it starts before the app and stops after it.
      initContainers:
        - name: slacktide
          image: slacktide # built from config/Dockerfile
          restartPolicy: Always
          # Probes and Prometheus come from outside the pod. All other routes still need the token.
          args: [serve, --admin, "0.0.0.0:6390", --public-admin, --log-format, json]
          env:
            - { name: SLACKTIDE_UPSTREAM, value: "redis://redis:6379" }
            - name: SLACKTIDE_PASSWORD
              valueFrom:
                secretKeyRef: { name: redis, key: password }
          ports:
            - { name: admin, containerPort: 6390 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
          resources:
            # No CPU limit: throttling would show as client latency.
            requests: { cpu: 500m, memory: 64Mi }
          volumeMounts:
            - { name: slacktide-state, mountPath: /var/lib/slacktide }
      containers:
        - name: app
          image: your-app
  volumeClaimTemplates:
    - metadata: { name: slacktide-state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
