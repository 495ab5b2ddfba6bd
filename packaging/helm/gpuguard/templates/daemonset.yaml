apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuguard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuguard.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuguard.selector" . | nindent 6 }}
      app.kubernetes.io/component: installer
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "gpuguard.labels" . | nindent 8 }}
        app.kubernetes.io/component: installer
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "gpuguard.pod" . | nindent 6 }}
      nodeSelector:
        kubernetes.io/os: linux
        {{- range $label, $value := omit .Values.nodeSelector "kubernetes.io/os" }}
        {{- if not (kindIs "invalid" $value) }}
        {{ quote $label }}: {{ quote $value }}
        {{- end }}
        {{- end }}
      {{- with .Values.cleanup.nodes }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchFields:
                  {{- range . }}
                  - {key: metadata.name, operator: NotIn, values: [{{ quote . }}]}
                  {{- end }}
      {{- end }}
      # This runs again after a reboot, and so repairs a node whose files were reset.
      initContainers:
        - {{- include "gpuguard.worker" (dict "root" . "verb" "install") | nindent 10 }}
            {{- range $feature := list "fence" "reserve" "checkpoint" }}
            {{- $mode := include "gpuguard.mode" (index $.Values $feature) }}
            {{- if eq $mode "off" }}
            - --without={{ $feature }}
            {{- else }}
            - --set={{ $feature }}.mode={{ $mode }}
            {{- end }}
            {{- end }}
            {{- with .Values.fromHandler }}
            - {{ include "gpuguard.argument" (print "--from-handler=" .) }}
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            - {{ include "gpuguard.argument" (printf "--set=%s=%s" $name (toJson $value)) }}
            {{- end }}
      containers:
        - name: idle
          {{- include "gpuguard.image" . | nindent 10 }}
          args: [idle]
          # The agent serves it, on the node's address, once metrics.address allows that.
          {{- with index .Values.settings "metrics.address" }}
          ports:
            - {name: metrics, containerPort: {{ splitList ":" . | last | int }}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
