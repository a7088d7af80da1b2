{{/*
A pod that is deleted sleeps, then lets its requests finish, and then exits. The server needs up to 5 s to exit, and
the sidecars are stopped after it.
*/}}
{{- define "modelstage.timeForRequests" -}}
{{ sub .Values.terminationGracePeriodSeconds (add .Values.preStopSeconds 10) }}
{{- end }}

{{- define "modelstage.gracePeriod" -}}
{{- $seconds := include "modelstage.timeForRequests" . }}
{{- if lt (int $seconds) 1 }}
{{- fail "terminationGracePeriodSeconds leaves no time for requests. Make it more than preStopSeconds plus 10." }}
{{- end }}
{{- $seconds }}
{{- end }}

{{/* The user's own flag or variable, if there is one. */}}
{{- define "modelstage.usersGracePeriod" -}}
{{- get (include "modelstage.usersOptions" (list . "server") | fromJson) "--grace-period" }}
{{- end }}
