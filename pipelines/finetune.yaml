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
          description: Arguments without an input of their own, as JSON.
          isOptional: true
          parameterType: STRING
        code:
          defaultValue: ''
          description: The step's code, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The keys of a site file, as JSON.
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
          description: Arguments without an input of their own, as JSON.
          isOptional: true
          parameterType: STRING
        code:
          defaultValue: ''
          description: The step's code, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          description: The keys of a site file, as JSON.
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
          defaultValue: '{}'
          description: Arguments without an input of their own, as JSON.
          isOptional: true
          parameterType: STRING
        batch_size:
          isOptional: true
          parameterType: NUMBER_INTEGER
        code:
          defaultValue: ''
          description: The step's code, as a base64 tar.gz.
          isOptional: true
          parameterType: STRING
        data:
          isOptional: true
          parameterType: STRING
        encoding:
          isOptional: true
          parameterType: STRING
        epochs:
          isOptional: true
          parameterType: NUMBER_INTEGER
        gpus:
          isOptional: true
          parameterType: NUMBER_INTEGER
        label_column:
          isOptional: true
          parameterType: STRING
        learning_rate:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_length:
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          isOptional: true
          parameterType: STRING
        method:
          isOptional: true
          parameterType: STRING
        model:
          isOptional: true
          parameterType: STRING
        num_nodes:
          isOptional: true
          parameterType: NUMBER_INTEGER
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        seed:
          isOptional: true
          parameterType: NUMBER_INTEGER
        site:
          defaultValue: ''
          description: The keys of a site file, as JSON.
          isOptional: true
          parameterType: STRING
        task:
          isOptional: true
          parameterType: STRING
        text_column:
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
        - call_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[3:]\nif not all(map(importlib.util.find_spec,\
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
        - --kfp-trainjob-step=evaluate
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from typing import NamedTuple, Optional

          from kfp import dsl

          from kfp_trainjob.components._steps import run_step

          def call_step(*, checkpoint: Optional[dsl.Input[dsl.Artifact]] = None, arguments:
          str = ''{}'', code: str = '''', site: str = '''', run_id: str = '''', metrics:
          dsl.Output[dsl.Metrics], confusion_matrix: dsl.Output[dsl.ClassificationMetrics],
          evaluation: dsl.Output[dsl.Artifact], report: dsl.Output[dsl.HTML]) -> NamedTuple("Outputs",
          [("scores", dict), ("score", float)]): return run_step("evaluate", locals(),
          contract=2)

          '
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
        - call_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[3:]\nif not all(map(importlib.util.find_spec,\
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
        - --kfp-trainjob-step=export
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from typing import NamedTuple, Optional

          from kfp import dsl

          from kfp_trainjob.components._steps import run_step

          def call_step(*, checkpoint: Optional[dsl.Input[dsl.Artifact]] = None, arguments:
          str = ''{}'', code: str = '''', site: str = '''', run_id: str = '''', model:
          dsl.Output[dsl.Model], report: dsl.Output[dsl.HTML]) -> NamedTuple("Outputs",
          [("model_uri", str)]): return run_step("export", locals(), contract=2)

          '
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
        - call_step
        - --disable_artifact_previews
        command:
        - python3
        - -c
        - "import importlib.util, json, os, subprocess, sys, tempfile\ninstall, command\
          \ = json.loads(sys.argv[1]), sys.argv[3:]\nif not all(map(importlib.util.find_spec,\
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
        - --kfp-trainjob-step=train
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from typing import NamedTuple, Optional

          from kfp import dsl

          from kfp_trainjob.components._steps import run_step

          def call_step(*, arguments: str = ''{}'', code: str = '''', site: str =
          '''', run_id: str = '''', model: str = None, data: str = None, task: str
          = None, method: str = None, epochs: int = None, batch_size: int = None,
          learning_rate: float = None, max_length: int = None, text_column: str =
          None, label_column: str = None, seed: int = None, encoding: str = None,
          num_nodes: int = None, gpus: int = None, memory: str = None, checkpoint:
          dsl.Output[dsl.Model], report: dsl.Output[dsl.HTML]) -> NamedTuple("Outputs",
          [("checkpoint_uri", str)]): return run_step("train", locals(), contract=2)

          '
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
                constant: '{}'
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
                constant: '{}'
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
                constant: '{

                  "recipe": "text",

                  "params": {

                  "model": {"$input": "model"},

                  "data": {"$input": "data"},

                  "task": {"$input": "task"},

                  "method": {"$input": "method"},

                  "epochs": {"$input": "epochs"},

                  "batch_size": {"$input": "batch_size"},

                  "learning_rate": {"$input": "learning_rate", "float": true},

                  "max_length": {"$input": "max_length"},

                  "text_column": {"$input": "text_column"},

                  "label_column": {"$input": "label_column"},

                  "seed": {"$input": "seed"},

                  "encoding": {"$input": "encoding"}

                  },

                  "num_nodes": {"$input": "num_nodes"},

                  "resources_per_node": {

                  "gpu": {"$input": "gpus"},

                  "memory": {"$input": "memory"}

                  }

                  }'
            batch_size:
              componentInputParameter: batch_size
            data:
              componentInputParameter: data
            encoding:
              componentInputParameter: encoding
            epochs:
              componentInputParameter: epochs
            gpus:
              componentInputParameter: gpus
            label_column:
              componentInputParameter: label_column
            learning_rate:
              componentInputParameter: learning_rate
            max_length:
              componentInputParameter: max_length
            memory:
              componentInputParameter: memory
            method:
              componentInputParameter: method
            model:
              componentInputParameter: model
            num_nodes:
              componentInputParameter: num_nodes
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
            seed:
              componentInputParameter: seed
            task:
              componentInputParameter: task
            text_column:
              componentInputParameter: text_column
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
