# Train on one node of Kubernetes. Set the image, the script and the claim, then:
#
#   kubectl apply -f llm_examples/kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  backoffLimit: 3
  podReplacementPolicy: Failed  # the next pod waits until this one has saved and gone
  podFailurePolicy:
    rules:
      - action: Ignore  # a stop is not counted as a failure
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob  # a run that has diverged would diverge again
        onExitCodes: {operator: In, values: [65]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # a step and two saves
      containers:
        - name: train
          image: my-image  # with bash and procps, and with llm_examples and train.py in its working directory
          # Only the container's first process gets the SIGTERM, so put no shell around this command.
          command: [llm_examples/run_unattended.sh, train.py, --output_dir, /shared/run, --save_minutes, "30"]
          volumeMounts: [{name: shared, mountPath: /shared}]
      volumes: [{name: shared, persistentVolumeClaim: {claimName: checkpoints}}]
