# PIPELINE DEFINITION
# Name: export
# Description: Exports a checkpoint's model, reloads the export and compares it with the original.
# Inputs:
#    arguments: str [Default: '{}']
#    checkpoint: system.Artifact
#    code: str [Default: '']
#    run_id: str [Default: '']
#    site: str [Default: '']
# Outputs:
#    model: system.Model
#    model_uri: str
#    report: system.HTML
components:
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
deploymentSpec:
  executors:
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
pipelineInfo:
  name: export
root:
  dag:
    outputs:
      artifacts:
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: export
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: export
      parameters:
        model_uri:
          valueFromParameter:
            outputParameterKey: model_uri
            producerSubtask: export
    tasks:
      export:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-export
        inputs:
          artifacts:
            checkpoint:
              componentInputArtifact: checkpoint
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
          name: export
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
