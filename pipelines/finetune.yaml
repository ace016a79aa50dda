# PIPELINE DEFINITION
# Name: finetune
# Description: Fine-tunes a Hugging Face model on your texts, scores it on held-out ones and exports it.
# Inputs:
#    batch_size: int [Default: 16.0]
#    data: str [Default: '']
#    encoding: str [Default: '']
#    epochs: int [Default: 3.0]
#    gpus: int [Default: 0.0]
#    label_column: str [Default: '']
#    learning_rate: float [Default: 0.0]
#    max_length: int [Default: 512.0]
#    memory: str [Default: '8Gi']
#    method: str [Default: 'full']
#    model: str [Default: 'distilbert/distilbert-base-uncased']
#    num_nodes: int [Default: 1.0]
#    seed: int [Default: 0.0]
#    task: str [Default: 'classification']
#    text_column: str [Default: '']
# Outputs:
#    accuracy: float
#    checkpoint_uri: str
#    model_uri: str
#    scores: dict
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        checkpoint:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: The checkpoint output of train.
          isOptional: true
      parameters:
        arguments:
          defaultValue: '{}'
          description: The arguments of evaluate(), as JSON or base64 JSON.
          isOptional: true
          parameterType: STRING
        code:
          defaultValue: ''
          description: The step's own code, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The site's settings, as JSON or base64 JSON.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        confusion_matrix:
          artifactType:
            schemaTitle: system.ClassificationMetrics
            schemaVersion: 0.0.1
        evaluation:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        score:
          parameterType: NUMBER_DOUBLE
        scores:
          parameterType: STRUCT
  comp-export:
    executorLabel: exec-export
    inputDefinitions:
      artifacts:
        checkpoint:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: The checkpoint output of train.
          isOptional: true
      parameters:
        arguments:
          defaultValue: '{}'
          description: The arguments of export(), as JSON or base64 JSON.
          isOptional: true
          parameterType: STRING
        code:
          defaultValue: ''
          description: The step's own code, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The site's settings, as JSON or base64 JSON.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        model_uri:
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        arguments:
          description: The arguments of train(), as JSON or base64 JSON.
          parameterType: STRING
        code:
          defaultValue: ''
          description: The code to run, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        num_nodes:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_batch_size:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_data:
          isOptional: true
          parameterType: STRING
        params_encoding:
          isOptional: true
          parameterType: STRING
        params_epochs:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_label_column:
          isOptional: true
          parameterType: STRING
        params_learning_rate:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        params_max_length:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_method:
          isOptional: true
          parameterType: STRING
        params_model:
          isOptional: true
          parameterType: STRING
        params_seed:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_task:
          isOptional: true
          parameterType: STRING
        params_text_column:
          isOptional: true
          parameterType: STRING
        resources_per_node_gpu:
          isOptional: true
          parameterType: NUMBER_INTEGER
        resources_per_node_memory:
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The site's settings, as JSON or base64 JSON.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        checkpoint:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        checkpoint_uri:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[2:]\nif not all(map(importlib.util.find_spec,\
          \ [\"kfp\", \"kfp_trainjob\"])):\n    if not install:\n        sys.exit(\"\
          error: This step's image lacks kfp-trainjob. In the site file, name [images]\
          \ \"\n                 \"that have it, or a pip requirement that installs\
          \ it, and compile again.\")\n    folder = tempfile.mkdtemp()\n    pip =\
          \ [sys.executable, \"-m\", \"pip\", \"install\", \"--quiet\", \"--disable-pip-version-check\"\
          ]\n    if subprocess.call([*pip, \"--no-cache-dir\", \"--target\", folder,\
          \ *install]):\n        sys.exit(\"error: pip could not install the site\
          \ file's requirement. Its reason is above.\")\n    os.environ[\"PYTHONPATH\"\
          ] = os.pathsep.join(filter(None, [folder, os.getenv(\"PYTHONPATH\")]))\n\
          os.execvp(command[0], command)\n"
        - '[]'
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate_step(\n    *,\n    metrics: dsl.Output[dsl.Metrics],\n\
          \    confusion_matrix: dsl.Output[dsl.ClassificationMetrics],\n    evaluation:\
          \ dsl.Output[dsl.Artifact],\n    report: dsl.Output[dsl.HTML],\n    checkpoint:\
          \ Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045\n    arguments:\
          \ str = \"{}\",\n    code: str = \"\",\n    site: str = \"\",\n    run_id:\
          \ str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"scores\", dict), (\"score\"\
          , float)]):  # type: ignore[valid-type]\n    \"\"\"Rebuilds a model from\
          \ its checkpoint and scores it on held-out data.\n\n    Args:\n        checkpoint:\
          \ The checkpoint output of train.\n        arguments: The arguments of evaluate(),\
          \ as JSON or base64 JSON.\n        code: The step's own code, as a base64\
          \ tar.gz.\n        site: The site's settings, as JSON or base64 JSON.\n\
          \        run_id: The run's id, which keeps a cache from skipping the step.\n\
          \    \"\"\"\n    inputs = dict(locals())\n    from kfp_trainjob.components._steps\
          \ import run_step\n\n    return run_step(\"evaluate\", inputs, contract=2)\n\
          \n"
        image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
        resources:
          cpuRequest: 0.5
          memoryRequest: 1.073741824
          resourceCpuRequest: 500m
          resourceMemoryRequest: 1Gi
    exec-export:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - export_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[2:]\nif not all(map(importlib.util.find_spec,\
          \ [\"kfp\", \"kfp_trainjob\"])):\n    if not install:\n        sys.exit(\"\
          error: This step's image lacks kfp-trainjob. In the site file, name [images]\
          \ \"\n                 \"that have it, or a pip requirement that installs\
          \ it, and compile again.\")\n    folder = tempfile.mkdtemp()\n    pip =\
          \ [sys.executable, \"-m\", \"pip\", \"install\", \"--quiet\", \"--disable-pip-version-check\"\
          ]\n    if subprocess.call([*pip, \"--no-cache-dir\", \"--target\", folder,\
          \ *install]):\n        sys.exit(\"error: pip could not install the site\
          \ file's requirement. Its reason is above.\")\n    os.environ[\"PYTHONPATH\"\
          ] = os.pathsep.join(filter(None, [folder, os.getenv(\"PYTHONPATH\")]))\n\
          os.execvp(command[0], command)\n"
        - '[]'
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef export_step(\n    *,\n    model: dsl.Output[dsl.Model],\n   \
          \ report: dsl.Output[dsl.HTML],\n    checkpoint: Optional[dsl.Input[dsl.Artifact]]\
          \ = None,  # noqa: UP045\n    arguments: str = \"{}\",\n    code: str =\
          \ \"\",\n    site: str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"\
          Outputs\", [(\"model_uri\", str)]):  # type: ignore[valid-type]\n    \"\"\
          \"Exports a checkpoint's model, reloads the export and compares it with\
          \ the original.\n\n    Args:\n        checkpoint: The checkpoint output\
          \ of train.\n        arguments: The arguments of export(), as JSON or base64\
          \ JSON.\n        code: The step's own code, as a base64 tar.gz.\n      \
          \  site: The site's settings, as JSON or base64 JSON.\n        run_id: The\
          \ run's id, which keeps a cache from skipping the step.\n    \"\"\"\n  \
          \  inputs = dict(locals())\n    from kfp_trainjob.components._steps import\
          \ run_step\n\n    return run_step(\"export\", inputs, contract=2)\n\n"
        image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
        resources:
          cpuRequest: 0.5
          memoryRequest: 1.073741824
          resourceCpuRequest: 500m
          resourceMemoryRequest: 1Gi
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[2:]\nif not all(map(importlib.util.find_spec,\
          \ [\"kfp\", \"kfp_trainjob\"])):\n    if not install:\n        sys.exit(\"\
          error: This step's image lacks kfp-trainjob. In the site file, name [images]\
          \ \"\n                 \"that have it, or a pip requirement that installs\
          \ it, and compile again.\")\n    folder = tempfile.mkdtemp()\n    pip =\
          \ [sys.executable, \"-m\", \"pip\", \"install\", \"--quiet\", \"--disable-pip-version-check\"\
          ]\n    if subprocess.call([*pip, \"--no-cache-dir\", \"--target\", folder,\
          \ *install]):\n        sys.exit(\"error: pip could not install the site\
          \ file's requirement. Its reason is above.\")\n    os.environ[\"PYTHONPATH\"\
          ] = os.pathsep.join(filter(None, [folder, os.getenv(\"PYTHONPATH\")]))\n\
          os.execvp(command[0], command)\n"
        - '[]'
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train_step(\n    *,\n    params_model: str = None,\n    params_data:\
          \ str = None,\n    params_task: str = None,\n    params_method: str = None,\n\
          \    params_epochs: int = None,\n    params_batch_size: int = None,\n  \
          \  params_learning_rate: float = None,\n    params_max_length: int = None,\n\
          \    params_text_column: str = None,\n    params_label_column: str = None,\n\
          \    params_seed: int = None,\n    params_encoding: str = None,\n    num_nodes:\
          \ int = None,\n    resources_per_node_gpu: int = None,\n    resources_per_node_memory:\
          \ str = None,\n    arguments: str,\n    checkpoint: dsl.Output[dsl.Model],\n\
          \    report: dsl.Output[dsl.HTML],\n    code: str = \"\",\n    site: str\
          \ = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"checkpoint_uri\"\
          , str)]):  # type: ignore[valid-type]\n    \"\"\"Runs a distributed training\
          \ job and waits for its checkpoint.\n\n    Args:\n        arguments: The\
          \ arguments of train(), as JSON or base64 JSON.\n        code: The code\
          \ to run, as a base64 tar.gz.\n        site: The site's settings, as JSON\
          \ or base64 JSON.\n        run_id: The run's id, which keeps a cache from\
          \ skipping the step.\n    \"\"\"\n    inputs = dict(locals())\n    from\
          \ kfp_trainjob.components._steps import run_step\n\n    return run_step(\"\
          train\", inputs, contract=2)\n\n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.268435456
          resourceCpuRequest: 100m
          resourceMemoryRequest: 256Mi
pipelineInfo:
  description: Fine-tunes a Hugging Face model on your texts, scores it on held-out
    ones and exports it.
  displayName: Text fine-tuning
  name: finetune
root:
  dag:
    outputs:
      parameters:
        accuracy:
          valueFromParameter:
            outputParameterKey: score
            producerSubtask: evaluate
        checkpoint_uri:
          valueFromParameter:
            outputParameterKey: checkpoint_uri
            producerSubtask: train
        model_uri:
          valueFromParameter:
            outputParameterKey: model_uri
            producerSubtask: export
        scores:
          valueFromParameter:
            outputParameterKey: scores
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - train
        inputs:
          artifacts:
            checkpoint:
              taskOutputArtifact:
                outputArtifactKey: checkpoint
                producerTask: train
          parameters:
            arguments:
              runtimeValue:
                constant: e30=
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: evaluate
      export:
        cachingOptions: {}
        componentRef:
          name: comp-export
        dependentTasks:
        - train
        inputs:
          artifacts:
            checkpoint:
              taskOutputArtifact:
                outputArtifactKey: checkpoint
                producerTask: train
          parameters:
            arguments:
              runtimeValue:
                constant: e30=
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: export
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        inputs:
          parameters:
            arguments:
              runtimeValue:
                constant: eyJyZWNpcGUiOiJ0ZXh0IiwicGFyYW1zIjp7Im1vZGVsIjpudWxsLCJkYXRhIjpudWxsLCJ0YXNrIjpudWxsLCJtZXRob2QiOm51bGwsImVwb2NocyI6bnVsbCwiYmF0Y2hfc2l6ZSI6bnVsbCwibGVhcm5pbmdfcmF0ZSI6bnVsbCwibWF4X2xlbmd0aCI6bnVsbCwidGV4dF9jb2x1bW4iOm51bGwsImxhYmVsX2NvbHVtbiI6bnVsbCwic2VlZCI6bnVsbCwiZW5jb2RpbmciOm51bGx9LCJudW1fbm9kZXMiOm51bGwsInJlc291cmNlc19wZXJfbm9kZSI6eyJncHUiOm51bGwsIm1lbW9yeSI6bnVsbH0sIiRpbnB1dHMiOlt7InBhdGgiOlsicGFyYW1zIiwibW9kZWwiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbW9kZWwiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJkYXRhIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2RhdGEiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJ0YXNrIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX3Rhc2siLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJtZXRob2QiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbWV0aG9kIiwidHlwZSI6InN0ciJ9fSx7InBhdGgiOlsicGFyYW1zIiwiZXBvY2hzIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2Vwb2NocyIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImJhdGNoX3NpemUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfYmF0Y2hfc2l6ZSIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImxlYXJuaW5nX3JhdGUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbGVhcm5pbmdfcmF0ZSIsInR5cGUiOiJmbG9hdCJ9fSx7InBhdGgiOlsicGFyYW1zIiwibWF4X2xlbmd0aCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19tYXhfbGVuZ3RoIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicGFyYW1zIiwidGV4dF9jb2x1bW4iXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfdGV4dF9jb2x1bW4iLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJsYWJlbF9jb2x1bW4iXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbGFiZWxfY29sdW1uIiwidHlwZSI6InN0ciJ9fSx7InBhdGgiOlsicGFyYW1zIiwic2VlZCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19zZWVkIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicGFyYW1zIiwiZW5jb2RpbmciXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfZW5jb2RpbmciLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJudW1fbm9kZXMiXSwidmFsdWUiOnsiaW5wdXQiOiJudW1fbm9kZXMiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJyZXNvdXJjZXNfcGVyX25vZGUiLCJncHUiXSwidmFsdWUiOnsiaW5wdXQiOiJyZXNvdXJjZXNfcGVyX25vZGVfZ3B1IiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicmVzb3VyY2VzX3Blcl9ub2RlIiwibWVtb3J5Il0sInZhbHVlIjp7ImlucHV0IjoicmVzb3VyY2VzX3Blcl9ub2RlX21lbW9yeSIsInR5cGUiOiJzdHIifX1dfQ==
            num_nodes:
              componentInputParameter: num_nodes
            params_batch_size:
              componentInputParameter: batch_size
            params_data:
              componentInputParameter: data
            params_encoding:
              componentInputParameter: encoding
            params_epochs:
              componentInputParameter: epochs
            params_label_column:
              componentInputParameter: label_column
            params_learning_rate:
              componentInputParameter: learning_rate
            params_max_length:
              componentInputParameter: max_length
            params_method:
              componentInputParameter: method
            params_model:
              componentInputParameter: model
            params_seed:
              componentInputParameter: seed
            params_task:
              componentInputParameter: task
            params_text_column:
              componentInputParameter: text_column
            resources_per_node_gpu:
              componentInputParameter: gpus
            resources_per_node_memory:
              componentInputParameter: memory
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      batch_size:
        defaultValue: 16.0
        description: Texts in one step on each process.
        isOptional: true
        parameterType: NUMBER_INTEGER
      data:
        defaultValue: ''
        description: A CSV, TSV, JSON Lines or Parquet file, a folder of them, or
          hf://OWNER/NAME.
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: Of the tables, such as cp1252. Empty detects it.
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training texts.
        isOptional: true
        parameterType: NUMBER_INTEGER
      gpus:
        defaultValue: 0.0
        description: GPUs for each node. 0 asks for none.
        isOptional: true
        parameterType: NUMBER_INTEGER
      label_column:
        defaultValue: ''
        description: The column of the labels or completions, likewise.
        isOptional: true
        parameterType: STRING
      learning_rate:
        defaultValue: 0.0
        description: The peak learning rate. 0 chooses for the method.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      max_length:
        defaultValue: 512.0
        description: Tokens of a text. The rest is cut off.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: 8Gi
        description: Memory for each node, such as 16Gi.
        isOptional: true
        parameterType: STRING
      method:
        defaultValue: full
        description: full, lora or osft.
        isOptional: true
        parameterType: STRING
      model:
        defaultValue: distilbert/distilbert-base-uncased
        description: Its name on the hub, or its folder as a path, pvc:// or s3://.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Training nodes.
        isOptional: true
        parameterType: NUMBER_INTEGER
      seed:
        defaultValue: 0.0
        description: Fixes the new weights and the order of the texts.
        isOptional: true
        parameterType: NUMBER_INTEGER
      task:
        defaultValue: classification
        description: classification, or sft for chats and for prompts with completions.
        isOptional: true
        parameterType: STRING
      text_column:
        defaultValue: ''
        description: The column of the texts or prompts, if it has no usual name.
          A pair is a,b.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      accuracy:
        parameterType: NUMBER_DOUBLE
      checkpoint_uri:
        parameterType: STRING
      model_uri:
        parameterType: STRING
      scores:
        parameterType: STRUCT
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
