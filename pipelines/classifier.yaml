# PIPELINE DEFINITION
# Name: classifier
# Description: Trains on Fashion-MNIST or your own images, scores the model and exports it.
# Inputs:
#    arch: str [Default: '']
#    batch_size: int [Default: 0.0]
#    data: str [Default: '']
#    data_dir: str [Default: '']
#    encoding: str [Default: '']
#    epochs: int [Default: 3.0]
#    formats: list [Default: ['onnx']]
#    gpus: int [Default: 0.0]
#    image_size: int [Default: 0.0]
#    learning_rate: float [Default: 0.0]
#    memory: str [Default: '4Gi']
#    num_nodes: int [Default: 2.0]
#    pretrained: bool [Default: True]
#    seed: int [Default: 0.0]
# Outputs:
#    accuracy: float
#    checkpoint_uri: str
#    model_uri: str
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
        formats:
          isOptional: true
          parameterType: LIST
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
        params_arch:
          isOptional: true
          parameterType: STRING
        params_batch_size:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_data:
          isOptional: true
          parameterType: STRING
        params_data_dir:
          isOptional: true
          parameterType: STRING
        params_encoding:
          isOptional: true
          parameterType: STRING
        params_epochs:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_image_size:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_learning_rate:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        params_pretrained:
          isOptional: true
          parameterType: BOOLEAN
        params_seed:
          isOptional: true
          parameterType: NUMBER_INTEGER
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
          \ *\n\ndef export_step(\n    *,\n    formats: list = None,\n    model: dsl.Output[dsl.Model],\n\
          \    report: dsl.Output[dsl.HTML],\n    checkpoint: Optional[dsl.Input[dsl.Artifact]]\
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
          \ *\n\ndef train_step(\n    *,\n    params_epochs: int = None,\n    params_batch_size:\
          \ int = None,\n    params_learning_rate: float = None,\n    params_seed:\
          \ int = None,\n    params_data_dir: str = None,\n    params_data: str =\
          \ None,\n    params_arch: str = None,\n    params_pretrained: bool = None,\n\
          \    params_image_size: int = None,\n    params_encoding: str = None,\n\
          \    num_nodes: int = None,\n    resources_per_node_gpu: int = None,\n \
          \   resources_per_node_memory: str = None,\n    arguments: str,\n    checkpoint:\
          \ dsl.Output[dsl.Model],\n    report: dsl.Output[dsl.HTML],\n    code: str\
          \ = \"\",\n    site: str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"\
          Outputs\", [(\"checkpoint_uri\", str)]):  # type: ignore[valid-type]\n \
          \   \"\"\"Runs a distributed training job and waits for its checkpoint.\n\
          \n    Args:\n        arguments: The arguments of train(), as JSON or base64\
          \ JSON.\n        code: The code to run, as a base64 tar.gz.\n        site:\
          \ The site's settings, as JSON or base64 JSON.\n        run_id: The run's\
          \ id, which keeps a cache from skipping the step.\n    \"\"\"\n    inputs\
          \ = dict(locals())\n    from kfp_trainjob.components._steps import run_step\n\
          \n    return run_step(\"train\", inputs, contract=2)\n\n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.268435456
          resourceCpuRequest: 100m
          resourceMemoryRequest: 256Mi
pipelineInfo:
  description: Trains on Fashion-MNIST or your own images, scores the model and exports
    it.
  displayName: Image classifier
  name: classifier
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
                constant: eyJmb3JtYXRzIjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbImZvcm1hdHMiXSwidmFsdWUiOnsiaW5wdXQiOiJmb3JtYXRzIiwidHlwZSI6Imxpc3QifX1dfQ==
            formats:
              componentInputParameter: formats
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
                constant: eyJyZWNpcGUiOiJpbWFnZXMiLCJwYXJhbXMiOnsiZXBvY2hzIjpudWxsLCJiYXRjaF9zaXplIjpudWxsLCJsZWFybmluZ19yYXRlIjpudWxsLCJzZWVkIjpudWxsLCJkYXRhX2RpciI6bnVsbCwiZGF0YSI6bnVsbCwiYXJjaCI6bnVsbCwicHJldHJhaW5lZCI6bnVsbCwiaW1hZ2Vfc2l6ZSI6bnVsbCwiZW5jb2RpbmciOm51bGx9LCJudW1fbm9kZXMiOm51bGwsInJlc291cmNlc19wZXJfbm9kZSI6eyJncHUiOm51bGwsIm1lbW9yeSI6bnVsbH0sIiRpbnB1dHMiOlt7InBhdGgiOlsicGFyYW1zIiwiZXBvY2hzIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2Vwb2NocyIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImJhdGNoX3NpemUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfYmF0Y2hfc2l6ZSIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImxlYXJuaW5nX3JhdGUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbGVhcm5pbmdfcmF0ZSIsInR5cGUiOiJmbG9hdCJ9fSx7InBhdGgiOlsicGFyYW1zIiwic2VlZCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19zZWVkIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicGFyYW1zIiwiZGF0YV9kaXIiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfZGF0YV9kaXIiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJkYXRhIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2RhdGEiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJhcmNoIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2FyY2giLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJwYXJhbXMiLCJwcmV0cmFpbmVkIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX3ByZXRyYWluZWQiLCJ0eXBlIjoiYm9vbCJ9fSx7InBhdGgiOlsicGFyYW1zIiwiaW1hZ2Vfc2l6ZSJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19pbWFnZV9zaXplIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicGFyYW1zIiwiZW5jb2RpbmciXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfZW5jb2RpbmciLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJudW1fbm9kZXMiXSwidmFsdWUiOnsiaW5wdXQiOiJudW1fbm9kZXMiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJyZXNvdXJjZXNfcGVyX25vZGUiLCJncHUiXSwidmFsdWUiOnsiaW5wdXQiOiJyZXNvdXJjZXNfcGVyX25vZGVfZ3B1IiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicmVzb3VyY2VzX3Blcl9ub2RlIiwibWVtb3J5Il0sInZhbHVlIjp7ImlucHV0IjoicmVzb3VyY2VzX3Blcl9ub2RlX21lbW9yeSIsInR5cGUiOiJzdHIifX1dfQ==
            num_nodes:
              componentInputParameter: num_nodes
            params_arch:
              componentInputParameter: arch
            params_batch_size:
              componentInputParameter: batch_size
            params_data:
              componentInputParameter: data
            params_data_dir:
              componentInputParameter: data_dir
            params_encoding:
              componentInputParameter: encoding
            params_epochs:
              componentInputParameter: epochs
            params_image_size:
              componentInputParameter: image_size
            params_learning_rate:
              componentInputParameter: learning_rate
            params_pretrained:
              componentInputParameter: pretrained
            params_seed:
              componentInputParameter: seed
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
      arch:
        defaultValue: ''
        description: A torchvision or timm model. Empty is resnet18, or a small CNN
          for the MNIST sets.
        isOptional: true
        parameterType: STRING
      batch_size:
        defaultValue: 0.0
        description: Images in one step on each process. 0 chooses for the model.
        isOptional: true
        parameterType: NUMBER_INTEGER
      data:
        defaultValue: ''
        description: Class folders or their archive, as a path, pvc:// or s3://. Or
          mnist or cifar-10.
        isOptional: true
        parameterType: STRING
      data_dir:
        defaultValue: ''
        description: A folder or pvc:// path with a named set's files. Empty fetches
          them.
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: Of class folders' names that are not UTF-8, such as gb18030.
          Empty detects it.
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training images.
        isOptional: true
        parameterType: NUMBER_INTEGER
      formats:
        defaultValue:
        - onnx
        description: Any of onnx, onnx-int8, pt2 and safetensors.
        isOptional: true
        parameterType: LIST
      gpus:
        defaultValue: 0.0
        description: GPUs for each node. 0 asks for none.
        isOptional: true
        parameterType: NUMBER_INTEGER
      image_size:
        defaultValue: 0.0
        description: The side of the images that arch gets. 0 is its own.
        isOptional: true
        parameterType: NUMBER_INTEGER
      learning_rate:
        defaultValue: 0.0
        description: The peak learning rate. 0 chooses for the model.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      memory:
        defaultValue: 4Gi
        description: Memory for each node, such as 16Gi.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 2.0
        description: Training nodes.
        isOptional: true
        parameterType: NUMBER_INTEGER
      pretrained:
        defaultValue: true
        description: Starts arch from its published weights.
        isOptional: true
        parameterType: BOOLEAN
      seed:
        defaultValue: 0.0
        description: Fixes the initial weights and the order of the images.
        isOptional: true
        parameterType: NUMBER_INTEGER
  outputDefinitions:
    parameters:
      accuracy:
        parameterType: NUMBER_DOUBLE
      checkpoint_uri:
        parameterType: STRING
      model_uri:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
