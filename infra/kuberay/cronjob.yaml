# Runs rayjob.yaml every night, never twice at once. It reads that file from a ConfigMap:
#   kubectl create configmap convert-fleet-rayjob --from-file=infra/kuberay/rayjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: convert-fleet-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 22500 # a little over the RayJob's own
      template:
        metadata:
          annotations: # moving this pod would fail the job
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: convert-fleet-nightly
          restartPolicy: Never
          volumes:
            - {name: rayjob, configMap: {name: convert-fleet-rayjob}}
          containers:
            - name: start-and-wait
              image: alpine/kubectl:1.34.1 # any image with kubectl and sh
              volumeMounts:
                - {name: rayjob, mountPath: /manifests, readOnly: true}
              resources:
                requests: {cpu: 50m, memory: 64Mi}
                limits: {memory: 256Mi}
              # Forbid only holds while this pod lives, so it stays until the RayJob ends.
              command:
                - sh
                - -euc
                - |
                  state() {
                    kubectl get rayjob convert-fleet --ignore-not-found \
                      -o 'jsonpath={.kind} {.status.jobDeploymentStatus}'
                  }
                  before=$(state)
                  case $before in
                    "" | *Complete | *Failed)
                      kubectl delete rayjob convert-fleet --ignore-not-found --cascade=foreground
                      kubectl create -f /manifests/rayjob.yaml ;;
                    *) echo "A run is under way ($before): waiting for that one." ;;
                  esac
                  while sleep 30; do
                    now=$(state) || continue
                    case $now in
                      *Complete) exit 0 ;;
                      "" | *Failed) echo "The run ended as: ${now:-deleted}"; exit 1 ;;
                    esac
                  done
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: convert-fleet-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: convert-fleet-nightly
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create]}
  - {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [convert-fleet], verbs: [get, list, watch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: convert-fleet-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: convert-fleet-nightly}
subjects:
  - {kind: ServiceAccount, name: convert-fleet-nightly}
