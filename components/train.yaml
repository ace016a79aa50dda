# PIPELINE DEFINITION
# Name: train
# Description: Runs a distributed training job and waits for its checkpoint.
# Inputs:
#    arguments: str
#    code: str [Default: '']
#    run_id: str [Default: '']
#    site: str [Default: '']
# Outputs:
#    checkpoint: system.Model
#    checkpoint_uri: str
#    report: system.HTML
components:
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
          \ *\n\ndef train_step(\n    *,\n    arguments: str,\n    checkpoint: dsl.Output[dsl.Model],\n\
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
pipelineInfo:
  name: train
root:
  dag:
    outputs:
      artifacts:
        checkpoint:
          artifactSelectors:
          - outputArtifactKey: checkpoint
            producerSubtask: train
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: train
      parameters:
        checkpoint_uri:
          valueFromParameter:
            outputParameterKey: checkpoint_uri
            producerSubtask: train
    tasks:
      train:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train
        inputs:
          parameters:
            arguments:
              componentInputParameter: arguments
            code:
              componentInputParameter: code
            run_id:
              componentInputParameter: run_id
            site:
              componentInputParameter: site
        taskInfo:
          name: train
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
