# The server has a namespace of its own, since that of the sandboxes has no network and no secret.
apiVersion: v1
kind: Namespace
metadata:
  name: "$NAMESPACE-server"
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/enforce-version: latest
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: cofferdam, namespace: "$NAMESPACE-server" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: cofferdam-server, namespace: "$NAMESPACE" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: cofferdam }
subjects:
  - { kind: ServiceAccount, name: cofferdam, namespace: "$NAMESPACE-server" }
---
# It holds the paused sandboxes, the snapshots and the audit log.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: cofferdam, namespace: "$NAMESPACE-server" }
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: 100Gi } }
---
# It needs two secrets: cofferdam-keys, with the file "keys", and cofferdam-tls, of the type for TLS.
apiVersion: apps/v1
kind: Deployment
metadata: { name: cofferdam, namespace: "$NAMESPACE-server" }
spec:
  # One server uses the claim at a time.
  replicas: 1
  strategy: { type: Recreate }
  selector: { matchLabels: { app.kubernetes.io/name: cofferdam-server } }
  template:
    metadata: { labels: { app.kubernetes.io/name: cofferdam-server } }
    spec:
      serviceAccountName: cofferdam
      enableServiceLinks: false
      # Sandboxes that pause at their time-out are paused now.
      terminationGracePeriodSeconds: 600
      securityContext:
        { runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: server
          image: $IMAGE
          command: [cofferdam, serve, --listen, "0.0.0.0:8700", --api-key-file, /keys/keys, --audit, /state/audit.jsonl,
                    --tls-certificate, /tls/tls.crt, --tls-key, /tls/tls.key, --backend, kubernetes, --namespace, "$NAMESPACE"]
          args: $OPTIONS
          env: [{ name: HOME, value: /state }]
          ports: [{ containerPort: 8700 }]
          readinessProbe: { httpGet: { path: /health, port: 8700, scheme: HTTPS } }
          resources: { requests: { cpu: 500m, memory: 512Mi } }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
            - { name: tmp, mountPath: /var/tmp }
            - { name: keys, mountPath: /keys }
            - { name: tls, mountPath: /tls }
      volumes:
        - { name: state, persistentVolumeClaim: { claimName: cofferdam } }
        - { name: tmp, emptyDir: {} }
        - { name: keys, secret: { secretName: cofferdam-keys } }
        - { name: tls, secret: { secretName: cofferdam-tls } }
---
apiVersion: v1
kind: Service
metadata: { name: cofferdam, namespace: "$NAMESPACE-server" }
spec:
  selector: { app.kubernetes.io/name: cofferdam-server }
  ports: [{ port: 443, targetPort: 8700 }]
