# The server. Its account has no right of its own: tenant.yaml lets it act as each tenant.
apiVersion: v1
kind: Namespace
metadata:
  name: nodeferry
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: nodeferry}
---
# Holds the database and the tenants' files, so it must fit all of their `disk` quotas.
# SQLite needs a disk of its own, and not a network file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: state}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 25Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: nodeferry}
spec:
  # Only one server can use a state folder.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: nodeferry}}
  template:
    metadata: {labels: {app: nodeferry}}
    spec:
      serviceAccountName: nodeferry
      enableServiceLinks: false
      # Time for the flush that follows SIGTERM.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would change the mode of every synced file.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: nodeferry
          command:
            - nodeferry
            - serve
            - --tenants=/etc/nodeferry/tenants/tenants.yaml
            - --state=/var/lib/nodeferry/state
            - --listen=0.0.0.0:8470
            - --tls-cert=/etc/nodeferry/tls/tls.crt
            - --tls-key=/etc/nodeferry/tls/tls.key
          env: [{name: HOME, value: /var/lib/nodeferry}]
          ports: [{name: https, containerPort: 8470}]
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            # Leave room for every tenant's `plugin_memory`.
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/nodeferry}
            - {name: tenants, mountPath: /etc/nodeferry/tenants, readOnly: true}
            - {name: tls, mountPath: /etc/nodeferry/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: state}}
        - {name: tenants, configMap: {name: tenants}}
        - {name: tls, secret: {secretName: tls}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: nodeferry}
spec:
  selector: {app: nodeferry}
  ports: [{name: https, port: 8470, targetPort: https}]
