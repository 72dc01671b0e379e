# The alternative to cronjob.yaml. RayCronJob is alpha, needs its feature gate, and lets runs overlap.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: convert-fleet-nightly
spec:
  schedule: "0 2 * * *"
  jobTemplate: # the spec of rayjob.yaml
    entrypoint: /app/jobs/convert_fleet.py /app/configs/nightly.yaml
    shutdownAfterJobFinishes: true
    activeDeadlineSeconds: 21600
    backoffLimit: 0 # a rejected model fails the job, and would be rejected again
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions: {mode: token} # KubeRay makes the token and keeps it in a Secret
      enableInTreeAutoscaling: true
      autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
      headGroupSpec:
        rayStartParams: {num-cpus: "0"} # only the driver runs here
        template:
          metadata:
            annotations: # the run ends with the head, so no node autoscaler may move it
              cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
              karpenter.sh/do-not-disrupt: "true"
          spec:
            serviceAccountName: convert-fleet
            restartPolicy: Never
            containers:
              - name: ray
                image: &image example.com/convert-fleet:0.2.0
                imagePullPolicy: Always # the zoo is in the image
                envFrom: &secrets
                  - secretRef: {name: convert-fleet}
                resources:
                  requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
                  limits: {cpu: "2", memory: 8Gi}
      workerGroupSpecs:
        - groupName: cpu
          replicas: 1
          minReplicas: 1
          maxReplicas: 8
          rayStartParams: {}
          template:
            spec:
              serviceAccountName: convert-fleet
              restartPolicy: Never
              containers:
                - name: ray
                  image: *image
                  imagePullPolicy: Always
                  envFrom: *secrets
                  resources: # what a node of 8 CPUs and 32 GiB has left for a pod
                    requests: {cpu: "7", memory: 26Gi, ephemeral-storage: 80Gi}
                    limits: {cpu: "7", memory: 26Gi}
        - groupName: l4
          replicas: 0
          minReplicas: 0
          maxReplicas: 2
          # The autoscaler knows a group with no pods only by these.
          labels: {ray.io/accelerator-type: L4, convert-fleet/compute-capability: sm89}
          rayStartParams: &gpu-only {num-cpus: "0"} # so that no export holds a GPU node
          template:
            spec:
              serviceAccountName: convert-fleet
              restartPolicy: Never
              nodeSelector: {node.kubernetes.io/instance-type: g6.2xlarge}
              tolerations: &gpu-tolerations
                - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              containers: &gpu-containers
                - name: ray
                  image: *image
                  imagePullPolicy: Always
                  envFrom: *secrets
                  resources:
                    requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: "1"}
                    limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
        - groupName: a10g
          replicas: 0
          minReplicas: 0
          maxReplicas: 2
          labels: {ray.io/accelerator-type: A10G, convert-fleet/compute-capability: sm86}
          rayStartParams: *gpu-only
          template:
            spec:
              serviceAccountName: convert-fleet
              restartPolicy: Never
              nodeSelector: {node.kubernetes.io/instance-type: g5.2xlarge}
              tolerations: *gpu-tolerations
              containers: *gpu-containers
