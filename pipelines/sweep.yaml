# PIPELINE DEFINITION
# Name: sweep
# Description: Trains two trials at a time, chooses on validation data, and scores and exports the winner.
# Inputs:
#    arch: str [Default: '']
#    data: str [Default: 'fashion-mnist']
#    data_dir: str [Default: '']
#    encoding: str [Default: '']
#    epochs: int [Default: 3.0]
#    gpus: int [Default: 0.0]
#    memory: str [Default: '4Gi']
#    num_nodes: int [Default: 1.0]
#    seed: int [Default: 0.0]
#    space: dict [Default: {'batch_size': [50.0, 100.0], 'learning_rate': [0.03, 0.1]}]
#    trials: int [Default: 0.0]
# Outputs:
#    accuracy: float
#    checkpoint_uri: str
#    model_uri: str
#    params: dict
components:
  comp-choose:
    executorLabel: exec-choose
    inputDefinitions:
      parameters:
        arguments:
          parameterType: STRING
        results:
          parameterType: LIST
        run_id:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        checkpoint_uri:
          parameterType: STRING
        params:
          parameterType: STRUCT
        score:
          parameterType: NUMBER_DOUBLE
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
        checkpoint_in:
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
        checkpoint_in:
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
  comp-for-loop-1:
    dag:
      outputs:
        parameters:
          pipelinechannel--train-checkpoint_uri:
            valueFromParameter:
              outputParameterKey: checkpoint_uri
              producerSubtask: train
      tasks:
        train:
          cachingOptions: {}
          componentRef:
            name: comp-train
          inputs:
            parameters:
              arguments:
                runtimeValue:
                  constant: eyJyZWNpcGUiOiJpbWFnZXMiLCJwYXJhbXMiOnsiZGF0YSI6bnVsbCwiYXJjaCI6bnVsbCwiZXBvY2hzIjpudWxsLCJzZWVkIjpudWxsLCJkYXRhX2RpciI6bnVsbCwiZW5jb2RpbmciOm51bGx9LCJudW1fbm9kZXMiOm51bGwsInJlc291cmNlc19wZXJfbm9kZSI6eyJncHUiOm51bGwsIm1lbW9yeSI6bnVsbH0sInRyaWFsIjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbInBhcmFtcyIsImRhdGEiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfZGF0YSIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbInBhcmFtcyIsImFyY2giXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfYXJjaCIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbInBhcmFtcyIsImVwb2NocyJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19lcG9jaHMiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJwYXJhbXMiLCJzZWVkIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX3NlZWQiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJwYXJhbXMiLCJkYXRhX2RpciJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19kYXRhX2RpciIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbInBhcmFtcyIsImVuY29kaW5nIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2VuY29kaW5nIiwidHlwZSI6InN0ciJ9fSx7InBhdGgiOlsibnVtX25vZGVzIl0sInZhbHVlIjp7ImlucHV0IjoibnVtX25vZGVzIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicmVzb3VyY2VzX3Blcl9ub2RlIiwiZ3B1Il0sInZhbHVlIjp7ImlucHV0IjoicmVzb3VyY2VzX3Blcl9ub2RlX2dwdSIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInJlc291cmNlc19wZXJfbm9kZSIsIm1lbW9yeSJdLCJ2YWx1ZSI6eyJpbnB1dCI6InJlc291cmNlc19wZXJfbm9kZV9tZW1vcnkiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJ0cmlhbCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InRyaWFsIiwidHlwZSI6InN0ciJ9fV19
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              params_arch:
                componentInputParameter: pipelinechannel--arch
              params_data:
                componentInputParameter: pipelinechannel--data
              params_data_dir:
                componentInputParameter: pipelinechannel--data_dir
              params_encoding:
                componentInputParameter: pipelinechannel--encoding
              params_epochs:
                componentInputParameter: pipelinechannel--epochs
              params_seed:
                componentInputParameter: pipelinechannel--seed
              resources_per_node_gpu:
                componentInputParameter: pipelinechannel--gpus
              resources_per_node_memory:
                componentInputParameter: pipelinechannel--memory
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              trial:
                componentInputParameter: pipelinechannel--trials-trials-loop-item
          taskInfo:
            name: train
    inputDefinitions:
      parameters:
        pipelinechannel--arch:
          parameterType: STRING
        pipelinechannel--data:
          parameterType: STRING
        pipelinechannel--data_dir:
          parameterType: STRING
        pipelinechannel--encoding:
          parameterType: STRING
        pipelinechannel--epochs:
          parameterType: NUMBER_INTEGER
        pipelinechannel--gpus:
          parameterType: NUMBER_INTEGER
        pipelinechannel--memory:
          parameterType: STRING
        pipelinechannel--num_nodes:
          parameterType: NUMBER_INTEGER
        pipelinechannel--seed:
          parameterType: NUMBER_INTEGER
        pipelinechannel--trials-trials:
          parameterType: LIST
        pipelinechannel--trials-trials-loop-item:
          parameterType: STRING
    outputDefinitions:
      parameters:
        pipelinechannel--train-checkpoint_uri:
          parameterType: LIST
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
        trial:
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
  comp-trials:
    executorLabel: exec-trials
    inputDefinitions:
      parameters:
        arguments:
          parameterType: STRING
        run_id:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        seed:
          isOptional: true
          parameterType: NUMBER_INTEGER
        site:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        space:
          isOptional: true
          parameterType: STRUCT
        trials:
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        trials:
          parameterType: LIST
deploymentSpec:
  executors:
    exec-choose:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - choose_step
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
          \ *\n\ndef choose_step(\n    *,\n    arguments: str,\n    results: list,\
          \  # type: ignore[type-arg]\n    report: dsl.Output[dsl.HTML],\n    site:\
          \ str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"\
          checkpoint_uri\", str), (\"params\", dict), (\"score\", float)]):  # type:\
          \ ignore[valid-type]\n    \"\"\"Chooses the trial with the best validation\
          \ score.\"\"\"\n    inputs = dict(locals())\n    from kfp_trainjob.components._steps\
          \ import run_step\n\n    return run_step(\"choose\", inputs, contract=2)\n\
          \n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.268435456
          resourceCpuRequest: 100m
          resourceMemoryRequest: 256Mi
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
          \ *\n\ndef evaluate_step(\n    *,\n    checkpoint_in: str = None,\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    confusion_matrix: dsl.Output[dsl.ClassificationMetrics],\n\
          \    evaluation: dsl.Output[dsl.Artifact],\n    report: dsl.Output[dsl.HTML],\n\
          \    checkpoint: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045\n\
          \    arguments: str = \"{}\",\n    code: str = \"\",\n    site: str = \"\
          \",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"scores\"\
          , dict), (\"score\", float)]):  # type: ignore[valid-type]\n    \"\"\"Rebuilds\
          \ a model from its checkpoint and scores it on held-out data.\n\n    Args:\n\
          \        checkpoint: The checkpoint output of train.\n        arguments:\
          \ The arguments of evaluate(), as JSON or base64 JSON.\n        code: The\
          \ step's own code, as a base64 tar.gz.\n        site: The site's settings,\
          \ as JSON or base64 JSON.\n        run_id: The run's id, which keeps a cache\
          \ from skipping the step.\n    \"\"\"\n    inputs = dict(locals())\n   \
          \ from kfp_trainjob.components._steps import run_step\n\n    return run_step(\"\
          evaluate\", inputs, contract=2)\n\n"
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
          \ *\n\ndef export_step(\n    *,\n    checkpoint_in: str = None,\n    model:\
          \ dsl.Output[dsl.Model],\n    report: dsl.Output[dsl.HTML],\n    checkpoint:\
          \ Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045\n    arguments:\
          \ str = \"{}\",\n    code: str = \"\",\n    site: str = \"\",\n    run_id:\
          \ str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"model_uri\", str)]):  #\
          \ type: ignore[valid-type]\n    \"\"\"Exports a checkpoint's model, reloads\
          \ the export and compares it with the original.\n\n    Args:\n        checkpoint:\
          \ The checkpoint output of train.\n        arguments: The arguments of export(),\
          \ as JSON or base64 JSON.\n        code: The step's own code, as a base64\
          \ tar.gz.\n        site: The site's settings, as JSON or base64 JSON.\n\
          \        run_id: The run's id, which keeps a cache from skipping the step.\n\
          \    \"\"\"\n    inputs = dict(locals())\n    from kfp_trainjob.components._steps\
          \ import run_step\n\n    return run_step(\"export\", inputs, contract=2)\n\
          \n"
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
          \ *\n\ndef train_step(\n    *,\n    params_data: str = None,\n    params_arch:\
          \ str = None,\n    params_epochs: int = None,\n    params_seed: int = None,\n\
          \    params_data_dir: str = None,\n    params_encoding: str = None,\n  \
          \  num_nodes: int = None,\n    resources_per_node_gpu: int = None,\n   \
          \ resources_per_node_memory: str = None,\n    trial: str = None,\n    arguments:\
          \ str,\n    checkpoint: dsl.Output[dsl.Model],\n    report: dsl.Output[dsl.HTML],\n\
          \    code: str = \"\",\n    site: str = \"\",\n    run_id: str = \"\",\n\
          ) -> NamedTuple(\"Outputs\", [(\"checkpoint_uri\", str)]):  # type: ignore[valid-type]\n\
          \    \"\"\"Runs a distributed training job and waits for its checkpoint.\n\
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
    exec-trials:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - trials_step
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
          \ *\n\ndef trials_step(\n    *,\n    space: dict = None,\n    trials: int\
          \ = None,\n    seed: int = None,\n    arguments: str,\n    site: str = \"\
          \",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"trials\"\
          , list)]):  # type: ignore[valid-type]\n    \"\"\"Lists the trials of a\
          \ grid or a random search.\"\"\"\n    inputs = dict(locals())\n    from\
          \ kfp_trainjob.components._steps import run_step\n\n    return run_step(\"\
          trials\", inputs, contract=2)\n\n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.268435456
          resourceCpuRequest: 100m
          resourceMemoryRequest: 256Mi
pipelineInfo:
  description: Trains two trials at a time, chooses on validation data, and scores
    and exports the winner.
  displayName: Parameter sweep
  name: sweep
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
            producerSubtask: choose
        model_uri:
          valueFromParameter:
            outputParameterKey: model_uri
            producerSubtask: export
        params:
          valueFromParameter:
            outputParameterKey: params
            producerSubtask: choose
    tasks:
      choose:
        cachingOptions: {}
        componentRef:
          name: comp-choose
        dependentTasks:
        - for-loop-1
        inputs:
          parameters:
            arguments:
              runtimeValue:
                constant: e30=
            results:
              taskOutputParameter:
                outputParameterKey: pipelinechannel--train-checkpoint_uri
                producerTask: for-loop-1
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: choose
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - choose
        inputs:
          parameters:
            arguments:
              runtimeValue:
                constant: eyJjaGVja3BvaW50IjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbImNoZWNrcG9pbnQiXSwidmFsdWUiOnsiaW5wdXQiOiJjaGVja3BvaW50X2luIiwidHlwZSI6InN0ciJ9fV19
            checkpoint_in:
              taskOutputParameter:
                outputParameterKey: checkpoint_uri
                producerTask: choose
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
        - choose
        inputs:
          parameters:
            arguments:
              runtimeValue:
                constant: eyJjaGVja3BvaW50IjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbImNoZWNrcG9pbnQiXSwidmFsdWUiOnsiaW5wdXQiOiJjaGVja3BvaW50X2luIiwidHlwZSI6InN0ciJ9fV19
            checkpoint_in:
              taskOutputParameter:
                outputParameterKey: checkpoint_uri
                producerTask: choose
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: export
      for-loop-1:
        componentRef:
          name: comp-for-loop-1
        dependentTasks:
        - trials
        inputs:
          parameters:
            pipelinechannel--arch:
              componentInputParameter: arch
            pipelinechannel--data:
              componentInputParameter: data
            pipelinechannel--data_dir:
              componentInputParameter: data_dir
            pipelinechannel--encoding:
              componentInputParameter: encoding
            pipelinechannel--epochs:
              componentInputParameter: epochs
            pipelinechannel--gpus:
              componentInputParameter: gpus
            pipelinechannel--memory:
              componentInputParameter: memory
            pipelinechannel--num_nodes:
              componentInputParameter: num_nodes
            pipelinechannel--seed:
              componentInputParameter: seed
            pipelinechannel--trials-trials:
              taskOutputParameter:
                outputParameterKey: trials
                producerTask: trials
        iteratorPolicy:
          parallelismLimit: 2
        parameterIterator:
          itemInput: pipelinechannel--trials-trials-loop-item
          items:
            inputParameter: pipelinechannel--trials-trials
        taskInfo:
          name: for-loop-1
      trials:
        cachingOptions: {}
        componentRef:
          name: comp-trials
        inputs:
          parameters:
            arguments:
              runtimeValue:
                constant: eyJzcGFjZSI6bnVsbCwidHJpYWxzIjpudWxsLCJzZWVkIjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbInNwYWNlIl0sInZhbHVlIjp7ImlucHV0Ijoic3BhY2UiLCJ0eXBlIjoiZGljdCJ9fSx7InBhdGgiOlsidHJpYWxzIl0sInZhbHVlIjp7ImlucHV0IjoidHJpYWxzIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsic2VlZCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InNlZWQiLCJ0eXBlIjoiaW50In19XX0=
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
            seed:
              componentInputParameter: seed
            space:
              componentInputParameter: space
            trials:
              componentInputParameter: trials
        taskInfo:
          name: trials
  inputDefinitions:
    parameters:
      arch:
        defaultValue: ''
        description: A torchvision or timm model. Empty is resnet18, or a small CNN
          for the MNIST sets.
        isOptional: true
        parameterType: STRING
      data:
        defaultValue: fashion-mnist
        description: As in the classifier pipeline, or fashion-mnist.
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
      gpus:
        defaultValue: 0.0
        description: GPUs for each node. 0 asks for none.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: 4Gi
        description: Memory for each node, such as 16Gi.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Nodes for each trial.
        isOptional: true
        parameterType: NUMBER_INTEGER
      seed:
        defaultValue: 0.0
        description: Fixes the search and the initial weights.
        isOptional: true
        parameterType: NUMBER_INTEGER
      space:
        defaultValue:
          batch_size:
          - 50.0
          - 100.0
          learning_rate:
          - 0.03
          - 0.1
        description: For each parameter of the images recipe, a list of values or
          a min and a max.
        isOptional: true
        parameterType: STRUCT
      trials:
        defaultValue: 0.0
        description: How many points to draw at random. 0 runs the whole grid.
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
      params:
        parameterType: STRUCT
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
