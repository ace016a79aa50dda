# PIPELINE DEFINITION
# Name: promote
# Description: Moves an alias to an export whose score is good enough.
# Inputs:
#    arguments: str
#    evaluation: system.Artifact
#    model: system.Artifact
#    run_id: str [Default: '']
#    site: str [Default: '']
# Outputs:
#    alias_uri: str
#    promoted: bool
#    reason: str
#    report: system.HTML
components:
  comp-promote:
    executorLabel: exec-promote
    inputDefinitions:
      artifacts:
        evaluation:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: The evaluation output of evaluate, to score the current model
            in the same way.
          isOptional: true
        model:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: The model output of export.
          isOptional: true
      parameters:
        arguments:
          description: The arguments of promote(), as JSON or base64 JSON.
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
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        alias_uri:
          parameterType: STRING
        promoted:
          parameterType: BOOLEAN
        reason:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-promote:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - promote_step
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
          \ *\n\ndef promote_step(\n    *,\n    arguments: str,\n    report: dsl.Output[dsl.HTML],\n\
          \    model: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045\n \
          \   evaluation: Optional[dsl.Input[dsl.Artifact]] = None,  # noqa: UP045\n\
          \    site: str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\"\
          , [(\"promoted\", bool), (\"reason\", str), (\"alias_uri\", str)]):  # type:\
          \ ignore[valid-type]\n    \"\"\"Moves an alias to an export whose score\
          \ is good enough.\n\n    Args:\n        arguments: The arguments of promote(),\
          \ as JSON or base64 JSON.\n        model: The model output of export.\n\
          \        evaluation: The evaluation output of evaluate, to score the current\
          \ model in the same way.\n        site: The site's settings, as JSON or\
          \ base64 JSON.\n        run_id: The run's id, which keeps a cache from skipping\
          \ the step.\n    \"\"\"\n    inputs = dict(locals())\n    from kfp_trainjob.components._steps\
          \ import run_step\n\n    return run_step(\"promote\", inputs, contract=2)\n\
          \n"
        image: python:3.11-slim
pipelineInfo:
  name: promote
root:
  dag:
    outputs:
      artifacts:
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: promote
      parameters:
        alias_uri:
          valueFromParameter:
            outputParameterKey: alias_uri
            producerSubtask: promote
        promoted:
          valueFromParameter:
            outputParameterKey: promoted
            producerSubtask: promote
        reason:
          valueFromParameter:
            outputParameterKey: reason
            producerSubtask: promote
    tasks:
      promote:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-promote
        inputs:
          artifacts:
            evaluation:
              componentInputArtifact: evaluation
            model:
              componentInputArtifact: model
          parameters:
            arguments:
              componentInputParameter: arguments
            run_id:
              componentInputParameter: run_id
            site:
              componentInputParameter: site
        taskInfo:
          name: promote
  inputDefinitions:
    artifacts:
      evaluation:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
        description: The evaluation output of evaluate, to score the current model
          in the same way.
        isOptional: true
      model:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
        description: The model output of export.
        isOptional: true
    parameters:
      arguments:
        description: The arguments of promote(), as JSON or base64 JSON.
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
      report:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
    parameters:
      alias_uri:
        parameterType: STRING
      promoted:
        parameterType: BOOLEAN
      reason:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
