# Two managers on a CloudNativePG database.
apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: ringway-control-db
spec:
  instances: 3
  postgresql:
    # A failover keeps every acknowledged write only if commits wait for a standby.
    synchronous:
      method: any
      number: 1
  storage:
    size: 5Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ringway-control
spec:
  replicas: 2
  selector:
    matchLabels: { app: ringway-control }
  template:
    metadata:
      labels: { app: ringway-control }
    spec:
      terminationGracePeriodSeconds: 45
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: ringway-control }
      containers:
        - name: control
          image: ringway
          args: [control, "--listen=0.0.0.0:7000", "--advertise=http://$(POD_IP):7000", "--id=$(POD_NAME)"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: RINGWAY_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: ringway-control-db-app, key: uri }
            - { name: RINGWAY_TOKEN_FILE, value: /secrets/token }
            - { name: RINGWAY_DRAIN_DELAY, value: 5s }
            - { name: RINGWAY_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 7000 }
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          # A process waits for what it depends on, so only a closed port calls for a restart.
          livenessProbe:
            tcpSocket: { port: http }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: token, mountPath: /secrets, readOnly: true }
      volumes:
        - name: token
          secret: { secretName: ringway }
---
apiVersion: v1
kind: Service
metadata:
  name: ringway-control
spec:
  selector: { app: ringway-control }
  ports:
    - { name: http, port: 7000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringway-control
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: ringway-control }
