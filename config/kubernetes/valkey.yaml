# One server with no disk. After a restart each host waits one interval, and the gates put back
# their overrides, budgets and fresh files.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: valkey
spec:
  serviceName: valkey
  selector:
    matchLabels: {app: valkey}
  template:
    metadata:
      labels: {app: valkey}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          command: [valkey-server]
          args:
            [--requirepass, $(PASSWORD), --save, "", --maxmemory, 512mb, --maxmemory-policy, noeviction]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: passwords, key: valkey}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            # Above maxmemory, which pacing may pass.
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  clusterIP: None
  selector: {app: valkey}
  ports:
    - {name: valkey, port: 6379}
