# An Argo Workflows step that fine-tunes, and a later step that runs only if the result has passed its gate.
#   kubectl apply -n ml -f examples/argo/rbac.yaml
#   argo submit -n ml examples/argo/workflow.yaml -p image=YOUR_OPERATOR_IMAGE
# The job's output and credentials are the chart's jobDefaults. See docs/python.md#argo-workflows.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: intents-
spec:
  entrypoint: main
  serviceAccountName: tunelet-workflow
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  arguments:
    parameters:
      - name: image  # Any with the package `tunelet`. The operator's has it.
  templates:
    - name: main
      steps:
        - - name: fine-tune
            template: fine-tune
            arguments:
              artifacts:
                - name: job
                  raw:
                    data: |
                      apiVersion: tunelet.dev/v1alpha1
                      kind: FineTuneJob
                      metadata:
                        name: "{{workflow.name}}"
                      spec:
                        model:
                          uri: hf://Qwen/Qwen3-0.6B
                        data:
                          train: [s3://my-data/intents/train.jsonl]
                          test: [s3://my-data/intents/test.jsonl]
                        evaluation:
                          gate: [{metric: exact, atLeast: 0.8}]
        - - name: deploy
            template: deploy
            arguments:
              parameters:
                - {name: uri, value: "{{steps.fine-tune.outputs.parameters.uri}}"}

    - name: fine-tune
      inputs:
        artifacts:
          - {name: job, path: /tmp/job.yaml}
      # If the step's pod is evicted, the next one finds the job that is already running.
      retryStrategy: {limit: "3", retryPolicy: OnError}
      script:
        image: "{{workflow.parameters.image}}"
        command: [python]
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        source: |
          import json, pathlib, sys
          from tunelet import Client, FineTuneJob, JobFailedError

          client = Client()
          try:
              job = client.wait(client.submit(FineTuneJob.from_file("/tmp/job.yaml")))
          except JobFailedError as error:
              sys.exit(str(error))
          scores = {metric: score.plain() for metric, score in job.scores.items()}
          pathlib.Path("/tmp/uri").write_text(job.status.artifact.uri)
          pathlib.Path("/tmp/scores.json").write_text(json.dumps(scores))
      outputs:
        parameters:
          - {name: uri, valueFrom: {path: /tmp/uri}}
          - {name: scores, valueFrom: {path: /tmp/scores.json}}

    # Put your own step here.
    - name: deploy
      inputs:
        parameters:
          - name: uri
      container:
        image: "{{workflow.parameters.image}}"
        command: [echo, "Ready to deploy:", "{{inputs.parameters.uri}}"]
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
