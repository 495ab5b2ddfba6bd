{{- define "gpuguard.name" -}}
{{- ternary .Release.Name (printf "%s-gpuguard" .Release.Name) (contains "gpuguard" .Release.Name) | trunc 35 | trimSuffix "-" -}}
{{- end }}

{{- define "gpuguard.selector" -}}
app.kubernetes.io/name: gpuguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuguard.labels" -}}
{{ include "gpuguard.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A feature's mode. YAML reads a bare off as false. */}}
{{- define "gpuguard.mode" -}}
{{ .mode | default "off" }}
{{- end }}

{{/* An argument as it is: Kubernetes would expand $(NAME) in it. */}}
{{- define "gpuguard.argument" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{- define "gpuguard.image" -}}
image: {{ printf "%s:%s" (required "set image.repository to the image that \"make image\" builds" .Values.image.repository) (required "set image.tag" .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the installer's pod and the clean-up's have in common. */}}
{{- define "gpuguard.pod" -}}
serviceAccountName: {{ include "gpuguard.name" . }}
# The host's files are reached through its first process.
hostPID: true
# It must start before the pods' network does.
hostNetwork: true
# An interrupted run rolls back.
terminationGracePeriodSeconds: 600
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* The container that works on the host, up to the end of its common arguments. */}}
{{- define "gpuguard.worker" -}}
name: {{ .verb }}
{{ include "gpuguard.image" .root }}
securityContext:
  privileged: true
  runAsUser: 0
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson .root.Values.resources }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  {{- range .root.Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
args:
  - --prefix={{ .root.Values.hostPrefix }}
  - {{ include "gpuguard.argument" (print "--startup-taint=" .root.Values.startupTaint) }}
  - {{ .verb }}
  - --timeout={{ .root.Values.timeout }}
  {{- range .root.Values.hints }}
  - {{ include "gpuguard.argument" . }}
  {{- end }}
{{- end }}
