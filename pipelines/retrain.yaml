# PIPELINE DEFINITION
# Name: retrain
# Description: Trains again if code, parameters or data have changed, and promotes a better model.
# Inputs:
#    alias: str [Default: 'production']
#    at_least: float [Default: 0.8]
#    batch_size: int [Default: 100.0]
#    beat_current: bool [Default: True]
#    data_dir: str [Default: '']
#    epochs: int [Default: 3.0]
#    force: bool [Default: False]
#    formats: list [Default: ['onnx']]
#    gpus: int [Default: 0.0]
#    keep: int [Default: 3.0]
#    learning_rate: float [Default: 0.1]
#    memory: str [Default: '4Gi']
#    num_nodes: int [Default: 2.0]
#    seed: int [Default: 0.0]
#    warm_start: bool [Default: True]
# Outputs:
#    model_uri: str
#    promoted: bool
#    reason: str
#    trained: bool
components:
  comp-conclude:
    executorLabel: exec-conclude
    inputDefinitions:
      parameters:
        alias:
          isOptional: true
          parameterType: STRING
        arguments:
          parameterType: STRING
        fingerprint:
          isOptional: true
          parameterType: STRING
        keep:
          isOptional: true
          parameterType: NUMBER_INTEGER
        model:
          isOptional: true
          parameterType: STRING
        promoted:
          isOptional: true
          parameterType: BOOLEAN
        reason:
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        model_uri:
          parameterType: STRING
        promoted:
          parameterType: BOOLEAN
        reason:
          parameterType: STRING
  comp-conclude-2:
    executorLabel: exec-conclude-2
    inputDefinitions:
      parameters:
        alias:
          isOptional: true
          parameterType: STRING
        arguments:
          parameterType: STRING
        run_id:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        model_uri:
          parameterType: STRING
        promoted:
          parameterType: BOOLEAN
        reason:
          parameterType: STRING
  comp-condition-2:
    dag:
      outputs:
        parameters:
          pipelinechannel--conclude-model_uri:
            valueFromParameter:
              outputParameterKey: model_uri
              producerSubtask: conclude
          pipelinechannel--conclude-promoted:
            valueFromParameter:
              outputParameterKey: promoted
              producerSubtask: conclude
          pipelinechannel--conclude-reason:
            valueFromParameter:
              outputParameterKey: reason
              producerSubtask: conclude
      tasks:
        conclude:
          cachingOptions: {}
          componentRef:
            name: comp-conclude
          dependentTasks:
          - export
          - promote
          inputs:
            parameters:
              alias:
                componentInputParameter: pipelinechannel--alias
              arguments:
                runtimeValue:
                  constant: eyJwcm9tb3RlZCI6bnVsbCwicmVhc29uIjpudWxsLCJhbGlhcyI6bnVsbCwia2VlcCI6bnVsbCwibW9kZWwiOm51bGwsImZpbmdlcnByaW50IjpudWxsLCIkaW5wdXRzIjpbeyJwYXRoIjpbInByb21vdGVkIl0sInZhbHVlIjp7ImlucHV0IjoicHJvbW90ZWQiLCJ0eXBlIjoiYm9vbCJ9fSx7InBhdGgiOlsicmVhc29uIl0sInZhbHVlIjp7ImlucHV0IjoicmVhc29uIiwidHlwZSI6InN0ciJ9fSx7InBhdGgiOlsiYWxpYXMiXSwidmFsdWUiOnsiaW5wdXQiOiJhbGlhcyIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbImtlZXAiXSwidmFsdWUiOnsiaW5wdXQiOiJrZWVwIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsibW9kZWwiXSwidmFsdWUiOnsiaW5wdXQiOiJtb2RlbCIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbImZpbmdlcnByaW50Il0sInZhbHVlIjp7ImlucHV0IjoiZmluZ2VycHJpbnQiLCJ0eXBlIjoic3RyIn19XX0=
              fingerprint:
                componentInputParameter: pipelinechannel--fingerprint-fingerprint
              keep:
                componentInputParameter: pipelinechannel--keep
              model:
                taskOutputParameter:
                  outputParameterKey: model_uri
                  producerTask: export
              promoted:
                taskOutputParameter:
                  outputParameterKey: promoted
                  producerTask: promote
              reason:
                taskOutputParameter:
                  outputParameterKey: reason
                  producerTask: promote
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
          taskInfo:
            name: conclude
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
                componentInputParameter: pipelinechannel--formats
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
          taskInfo:
            name: export
        promote:
          cachingOptions: {}
          componentRef:
            name: comp-promote
          dependentTasks:
          - evaluate
          - export
          inputs:
            artifacts:
              evaluation:
                taskOutputArtifact:
                  outputArtifactKey: evaluation
                  producerTask: evaluate
              model:
                taskOutputArtifact:
                  outputArtifactKey: model
                  producerTask: export
            parameters:
              alias:
                componentInputParameter: pipelinechannel--alias
              arguments:
                runtimeValue:
                  constant: eyJzY29yZXMiOm51bGwsImFsaWFzIjpudWxsLCJtZXRyaWMiOiJhY2N1cmFjeSIsImF0X2xlYXN0IjpudWxsLCJiZWF0X2N1cnJlbnQiOm51bGwsImZhaWxfaWZfcmVmdXNlZCI6ZmFsc2UsIiRpbnB1dHMiOlt7InBhdGgiOlsic2NvcmVzIl0sInZhbHVlIjp7ImlucHV0Ijoic2NvcmVzIiwidHlwZSI6ImRpY3QifX0seyJwYXRoIjpbImFsaWFzIl0sInZhbHVlIjp7ImlucHV0IjoiYWxpYXMiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJhdF9sZWFzdCJdLCJ2YWx1ZSI6eyJpbnB1dCI6ImF0X2xlYXN0IiwidHlwZSI6ImZsb2F0In19LHsicGF0aCI6WyJiZWF0X2N1cnJlbnQiXSwidmFsdWUiOnsiaW5wdXQiOiJiZWF0X2N1cnJlbnQiLCJ0eXBlIjoiYm9vbCJ9fV19
              at_least:
                componentInputParameter: pipelinechannel--at_least
              beat_current:
                componentInputParameter: pipelinechannel--beat_current
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              scores:
                taskOutputParameter:
                  outputParameterKey: scores
                  producerTask: evaluate
          taskInfo:
            name: promote
        train:
          cachingOptions: {}
          componentRef:
            name: comp-train
          inputs:
            parameters:
              arguments:
                runtimeValue:
                  constant: eyJyZWNpcGUiOiJmYXNoaW9uLW1uaXN0IiwicGFyYW1zIjp7ImVwb2NocyI6bnVsbCwiYmF0Y2hfc2l6ZSI6bnVsbCwibGVhcm5pbmdfcmF0ZSI6bnVsbCwic2VlZCI6bnVsbCwiZGF0YV9kaXIiOm51bGx9LCJudW1fbm9kZXMiOm51bGwsInJlc291cmNlc19wZXJfbm9kZSI6eyJncHUiOm51bGwsIm1lbW9yeSI6bnVsbH0sIndhcm1fc3RhcnQiOm51bGwsIiRpbnB1dHMiOlt7InBhdGgiOlsicGFyYW1zIiwiZXBvY2hzIl0sInZhbHVlIjp7ImlucHV0IjoicGFyYW1zX2Vwb2NocyIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImJhdGNoX3NpemUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfYmF0Y2hfc2l6ZSIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInBhcmFtcyIsImxlYXJuaW5nX3JhdGUiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfbGVhcm5pbmdfcmF0ZSIsInR5cGUiOiJmbG9hdCJ9fSx7InBhdGgiOlsicGFyYW1zIiwic2VlZCJdLCJ2YWx1ZSI6eyJpbnB1dCI6InBhcmFtc19zZWVkIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicGFyYW1zIiwiZGF0YV9kaXIiXSwidmFsdWUiOnsiaW5wdXQiOiJwYXJhbXNfZGF0YV9kaXIiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJudW1fbm9kZXMiXSwidmFsdWUiOnsiaW5wdXQiOiJudW1fbm9kZXMiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJyZXNvdXJjZXNfcGVyX25vZGUiLCJncHUiXSwidmFsdWUiOnsiaW5wdXQiOiJyZXNvdXJjZXNfcGVyX25vZGVfZ3B1IiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsicmVzb3VyY2VzX3Blcl9ub2RlIiwibWVtb3J5Il0sInZhbHVlIjp7ImlucHV0IjoicmVzb3VyY2VzX3Blcl9ub2RlX21lbW9yeSIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbIndhcm1fc3RhcnQiXSwidmFsdWUiOnsiaW5wdXQiOiJ3YXJtX3N0YXJ0IiwidHlwZSI6InN0ciJ9fV19
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              params_batch_size:
                componentInputParameter: pipelinechannel--batch_size
              params_data_dir:
                componentInputParameter: pipelinechannel--data_dir
              params_epochs:
                componentInputParameter: pipelinechannel--epochs
              params_learning_rate:
                componentInputParameter: pipelinechannel--learning_rate
              params_seed:
                componentInputParameter: pipelinechannel--seed
              resources_per_node_gpu:
                componentInputParameter: pipelinechannel--gpus
              resources_per_node_memory:
                componentInputParameter: pipelinechannel--memory
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              warm_start:
                componentInputParameter: pipelinechannel--fingerprint-warm_start
          taskInfo:
            name: train
    inputDefinitions:
      parameters:
        pipelinechannel--alias:
          parameterType: STRING
        pipelinechannel--at_least:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--batch_size:
          parameterType: NUMBER_INTEGER
        pipelinechannel--beat_current:
          parameterType: BOOLEAN
        pipelinechannel--data_dir:
          parameterType: STRING
        pipelinechannel--epochs:
          parameterType: NUMBER_INTEGER
        pipelinechannel--fingerprint-changed:
          parameterType: BOOLEAN
        pipelinechannel--fingerprint-fingerprint:
          parameterType: STRING
        pipelinechannel--fingerprint-warm_start:
          parameterType: STRING
        pipelinechannel--formats:
          parameterType: LIST
        pipelinechannel--gpus:
          parameterType: NUMBER_INTEGER
        pipelinechannel--keep:
          parameterType: NUMBER_INTEGER
        pipelinechannel--learning_rate:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--memory:
          parameterType: STRING
        pipelinechannel--num_nodes:
          parameterType: NUMBER_INTEGER
        pipelinechannel--seed:
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        pipelinechannel--conclude-model_uri:
          parameterType: STRING
        pipelinechannel--conclude-promoted:
          parameterType: BOOLEAN
        pipelinechannel--conclude-reason:
          parameterType: STRING
  comp-condition-3:
    dag:
      outputs:
        parameters:
          pipelinechannel--conclude-2-model_uri:
            valueFromParameter:
              outputParameterKey: model_uri
              producerSubtask: conclude-2
          pipelinechannel--conclude-2-promoted:
            valueFromParameter:
              outputParameterKey: promoted
              producerSubtask: conclude-2
          pipelinechannel--conclude-2-reason:
            valueFromParameter:
              outputParameterKey: reason
              producerSubtask: conclude-2
      tasks:
        conclude-2:
          cachingOptions: {}
          componentRef:
            name: comp-conclude-2
          inputs:
            parameters:
              alias:
                componentInputParameter: pipelinechannel--alias
              arguments:
                runtimeValue:
                  constant: eyJhbGlhcyI6bnVsbCwiJGlucHV0cyI6W3sicGF0aCI6WyJhbGlhcyJdLCJ2YWx1ZSI6eyJpbnB1dCI6ImFsaWFzIiwidHlwZSI6InN0ciJ9fV19
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
          taskInfo:
            name: conclude-2
    inputDefinitions:
      parameters:
        pipelinechannel--alias:
          parameterType: STRING
        pipelinechannel--fingerprint-changed:
          parameterType: BOOLEAN
    outputDefinitions:
      parameters:
        pipelinechannel--conclude-2-model_uri:
          parameterType: STRING
        pipelinechannel--conclude-2-promoted:
          parameterType: BOOLEAN
        pipelinechannel--conclude-2-reason:
          parameterType: STRING
  comp-condition-branches-1:
    dag:
      outputs:
        parameters:
          pipelinechannel--condition-branches-1-oneof-1:
            valueFromOneof:
              parameterSelectors:
              - outputParameterKey: pipelinechannel--conclude-promoted
                producerSubtask: condition-2
              - outputParameterKey: pipelinechannel--conclude-2-promoted
                producerSubtask: condition-3
          pipelinechannel--condition-branches-1-oneof-2:
            valueFromOneof:
              parameterSelectors:
              - outputParameterKey: pipelinechannel--conclude-reason
                producerSubtask: condition-2
              - outputParameterKey: pipelinechannel--conclude-2-reason
                producerSubtask: condition-3
          pipelinechannel--condition-branches-1-oneof-3:
            valueFromOneof:
              parameterSelectors:
              - outputParameterKey: pipelinechannel--conclude-model_uri
                producerSubtask: condition-2
              - outputParameterKey: pipelinechannel--conclude-2-model_uri
                producerSubtask: condition-3
      tasks:
        condition-2:
          componentRef:
            name: comp-condition-2
          inputs:
            parameters:
              pipelinechannel--alias:
                componentInputParameter: pipelinechannel--alias
              pipelinechannel--at_least:
                componentInputParameter: pipelinechannel--at_least
              pipelinechannel--batch_size:
                componentInputParameter: pipelinechannel--batch_size
              pipelinechannel--beat_current:
                componentInputParameter: pipelinechannel--beat_current
              pipelinechannel--data_dir:
                componentInputParameter: pipelinechannel--data_dir
              pipelinechannel--epochs:
                componentInputParameter: pipelinechannel--epochs
              pipelinechannel--fingerprint-changed:
                componentInputParameter: pipelinechannel--fingerprint-changed
              pipelinechannel--fingerprint-fingerprint:
                componentInputParameter: pipelinechannel--fingerprint-fingerprint
              pipelinechannel--fingerprint-warm_start:
                componentInputParameter: pipelinechannel--fingerprint-warm_start
              pipelinechannel--formats:
                componentInputParameter: pipelinechannel--formats
              pipelinechannel--gpus:
                componentInputParameter: pipelinechannel--gpus
              pipelinechannel--keep:
                componentInputParameter: pipelinechannel--keep
              pipelinechannel--learning_rate:
                componentInputParameter: pipelinechannel--learning_rate
              pipelinechannel--memory:
                componentInputParameter: pipelinechannel--memory
              pipelinechannel--num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              pipelinechannel--seed:
                componentInputParameter: pipelinechannel--seed
          taskInfo:
            name: condition-2
          triggerPolicy:
            condition: inputs.parameter_values['pipelinechannel--fingerprint-changed']
              == true
        condition-3:
          componentRef:
            name: comp-condition-3
          inputs:
            parameters:
              pipelinechannel--alias:
                componentInputParameter: pipelinechannel--alias
              pipelinechannel--fingerprint-changed:
                componentInputParameter: pipelinechannel--fingerprint-changed
          taskInfo:
            name: condition-3
          triggerPolicy:
            condition: '!(inputs.parameter_values[''pipelinechannel--fingerprint-changed'']
              == true)'
    inputDefinitions:
      parameters:
        pipelinechannel--alias:
          parameterType: STRING
        pipelinechannel--at_least:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--batch_size:
          parameterType: NUMBER_INTEGER
        pipelinechannel--beat_current:
          parameterType: BOOLEAN
        pipelinechannel--data_dir:
          parameterType: STRING
        pipelinechannel--epochs:
          parameterType: NUMBER_INTEGER
        pipelinechannel--fingerprint-changed:
          parameterType: BOOLEAN
        pipelinechannel--fingerprint-fingerprint:
          parameterType: STRING
        pipelinechannel--fingerprint-warm_start:
          parameterType: STRING
        pipelinechannel--formats:
          parameterType: LIST
        pipelinechannel--gpus:
          parameterType: NUMBER_INTEGER
        pipelinechannel--keep:
          parameterType: NUMBER_INTEGER
        pipelinechannel--learning_rate:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--memory:
          parameterType: STRING
        pipelinechannel--num_nodes:
          parameterType: NUMBER_INTEGER
        pipelinechannel--seed:
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        pipelinechannel--condition-branches-1-oneof-1:
          parameterType: BOOLEAN
        pipelinechannel--condition-branches-1-oneof-2:
          parameterType: STRING
        pipelinechannel--condition-branches-1-oneof-3:
          parameterType: STRING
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
  comp-fingerprint:
    executorLabel: exec-fingerprint
    inputDefinitions:
      parameters:
        alias:
          isOptional: true
          parameterType: STRING
        arguments:
          parameterType: STRING
        data:
          isOptional: true
          parameterType: STRING
        force:
          isOptional: true
          parameterType: BOOLEAN
        run_id:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        settings_export_formats:
          isOptional: true
          parameterType: LIST
        settings_promote_at_least:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        settings_promote_beat_current:
          isOptional: true
          parameterType: BOOLEAN
        settings_train_num_nodes:
          isOptional: true
          parameterType: NUMBER_INTEGER
        settings_train_params_batch_size:
          isOptional: true
          parameterType: NUMBER_INTEGER
        settings_train_params_epochs:
          isOptional: true
          parameterType: NUMBER_INTEGER
        settings_train_params_learning_rate:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        settings_train_params_seed:
          isOptional: true
          parameterType: NUMBER_INTEGER
        settings_train_resources_per_node_gpu:
          isOptional: true
          parameterType: NUMBER_INTEGER
        settings_train_resources_per_node_memory:
          isOptional: true
          parameterType: STRING
        site:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        warm_start:
          isOptional: true
          parameterType: BOOLEAN
    outputDefinitions:
      parameters:
        changed:
          parameterType: BOOLEAN
        fingerprint:
          parameterType: STRING
        warm_start:
          parameterType: STRING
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
        alias:
          isOptional: true
          parameterType: STRING
        arguments:
          description: The arguments of promote(), as JSON or base64 JSON.
          parameterType: STRING
        at_least:
          isOptional: true
          parameterType: NUMBER_DOUBLE
        beat_current:
          isOptional: true
          parameterType: BOOLEAN
        run_id:
          defaultValue: ''
          description: The run's id, which keeps a cache from skipping the step.
          isOptional: true
          parameterType: STRING
        scores:
          isOptional: true
          parameterType: STRUCT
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
        params_data_dir:
          isOptional: true
          parameterType: STRING
        params_epochs:
          isOptional: true
          parameterType: NUMBER_INTEGER
        params_learning_rate:
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        warm_start:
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
    exec-conclude:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - conclude_step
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
          \ *\n\ndef conclude_step(\n    *,\n    promoted: bool = None,\n    reason:\
          \ str = None,\n    alias: str = None,\n    keep: int = None,\n    model:\
          \ str = None,\n    fingerprint: str = None,\n    arguments: str,\n    site:\
          \ str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"\
          promoted\", bool), (\"reason\", str), (\"model_uri\", str)]):  # type: ignore[valid-type]\n\
          \    \"\"\"Records the run, prunes older ones, and says what the alias names.\"\
          \"\"\n    inputs = dict(locals())\n    from kfp_trainjob.components._steps\
          \ import run_step\n\n    return run_step(\"conclude\", inputs, contract=2)\n\
          \n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.268435456
          resourceCpuRequest: 100m
          resourceMemoryRequest: 256Mi
    exec-conclude-2:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - conclude_step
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
          \ *\n\ndef conclude_step(\n    *,\n    alias: str = None,\n    arguments:\
          \ str,\n    site: str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"\
          Outputs\", [(\"promoted\", bool), (\"reason\", str), (\"model_uri\", str)]):\
          \  # type: ignore[valid-type]\n    \"\"\"Records the run, prunes older ones,\
          \ and says what the alias names.\"\"\"\n    inputs = dict(locals())\n  \
          \  from kfp_trainjob.components._steps import run_step\n\n    return run_step(\"\
          conclude\", inputs, contract=2)\n\n"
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
    exec-fingerprint:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - fingerprint_step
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
          \ *\n\ndef fingerprint_step(\n    *,\n    alias: str = None,\n    data:\
          \ str = None,\n    force: bool = None,\n    warm_start: bool = None,\n \
          \   settings_train_num_nodes: int = None,\n    settings_train_params_epochs:\
          \ int = None,\n    settings_train_params_batch_size: int = None,\n    settings_train_params_learning_rate:\
          \ float = None,\n    settings_train_params_seed: int = None,\n    settings_train_resources_per_node_gpu:\
          \ int = None,\n    settings_train_resources_per_node_memory: str = None,\n\
          \    settings_export_formats: list = None,\n    settings_promote_at_least:\
          \ float = None,\n    settings_promote_beat_current: bool = None,\n    arguments:\
          \ str,\n    site: str = \"\",\n    run_id: str = \"\",\n) -> NamedTuple(\"\
          Outputs\", [(\"changed\", bool), (\"fingerprint\", str), (\"warm_start\"\
          , str)]):  # type: ignore[valid-type]\n    \"\"\"Compares code, parameters\
          \ and data with those of the last finished run.\"\"\"\n    inputs = dict(locals())\n\
          \    from kfp_trainjob.components._steps import run_step\n\n    return run_step(\"\
          fingerprint\", inputs, contract=2)\n\n"
        image: python:3.11-slim
        resources:
          cpuRequest: 0.5
          memoryRequest: 1.073741824
          resourceCpuRequest: 500m
          resourceMemoryRequest: 1Gi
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
          \ *\n\ndef promote_step(\n    *,\n    scores: dict = None,\n    alias: str\
          \ = None,\n    at_least: float = None,\n    beat_current: bool = None,\n\
          \    arguments: str,\n    report: dsl.Output[dsl.HTML],\n    model: Optional[dsl.Input[dsl.Artifact]]\
          \ = None,  # noqa: UP045\n    evaluation: Optional[dsl.Input[dsl.Artifact]]\
          \ = None,  # noqa: UP045\n    site: str = \"\",\n    run_id: str = \"\"\
          ,\n) -> NamedTuple(\"Outputs\", [(\"promoted\", bool), (\"reason\", str),\
          \ (\"alias_uri\", str)]):  # type: ignore[valid-type]\n    \"\"\"Moves an\
          \ alias to an export whose score is good enough.\n\n    Args:\n        arguments:\
          \ The arguments of promote(), as JSON or base64 JSON.\n        model: The\
          \ model output of export.\n        evaluation: The evaluation output of\
          \ evaluate, to score the current model in the same way.\n        site: The\
          \ site's settings, as JSON or base64 JSON.\n        run_id: The run's id,\
          \ which keeps a cache from skipping the step.\n    \"\"\"\n    inputs =\
          \ dict(locals())\n    from kfp_trainjob.components._steps import run_step\n\
          \n    return run_step(\"promote\", inputs, contract=2)\n\n"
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
          \ int = None,\n    params_data_dir: str = None,\n    num_nodes: int = None,\n\
          \    resources_per_node_gpu: int = None,\n    resources_per_node_memory:\
          \ str = None,\n    warm_start: str = None,\n    arguments: str,\n    checkpoint:\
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
  description: Trains again if code, parameters or data have changed, and promotes
    a better model.
  displayName: Retrain an image classifier
  name: retrain
root:
  dag:
    outputs:
      parameters:
        model_uri:
          valueFromParameter:
            outputParameterKey: pipelinechannel--condition-branches-1-oneof-3
            producerSubtask: condition-branches-1
        promoted:
          valueFromParameter:
            outputParameterKey: pipelinechannel--condition-branches-1-oneof-1
            producerSubtask: condition-branches-1
        reason:
          valueFromParameter:
            outputParameterKey: pipelinechannel--condition-branches-1-oneof-2
            producerSubtask: condition-branches-1
        trained:
          valueFromParameter:
            outputParameterKey: changed
            producerSubtask: fingerprint
    tasks:
      condition-branches-1:
        componentRef:
          name: comp-condition-branches-1
        dependentTasks:
        - fingerprint
        inputs:
          parameters:
            pipelinechannel--alias:
              componentInputParameter: alias
            pipelinechannel--at_least:
              componentInputParameter: at_least
            pipelinechannel--batch_size:
              componentInputParameter: batch_size
            pipelinechannel--beat_current:
              componentInputParameter: beat_current
            pipelinechannel--data_dir:
              componentInputParameter: data_dir
            pipelinechannel--epochs:
              componentInputParameter: epochs
            pipelinechannel--fingerprint-changed:
              taskOutputParameter:
                outputParameterKey: changed
                producerTask: fingerprint
            pipelinechannel--fingerprint-fingerprint:
              taskOutputParameter:
                outputParameterKey: fingerprint
                producerTask: fingerprint
            pipelinechannel--fingerprint-warm_start:
              taskOutputParameter:
                outputParameterKey: warm_start
                producerTask: fingerprint
            pipelinechannel--formats:
              componentInputParameter: formats
            pipelinechannel--gpus:
              componentInputParameter: gpus
            pipelinechannel--keep:
              componentInputParameter: keep
            pipelinechannel--learning_rate:
              componentInputParameter: learning_rate
            pipelinechannel--memory:
              componentInputParameter: memory
            pipelinechannel--num_nodes:
              componentInputParameter: num_nodes
            pipelinechannel--seed:
              componentInputParameter: seed
        taskInfo:
          name: condition-branches-1
      fingerprint:
        cachingOptions: {}
        componentRef:
          name: comp-fingerprint
        inputs:
          parameters:
            alias:
              componentInputParameter: alias
            arguments:
              runtimeValue:
                constant: eyJhbGlhcyI6bnVsbCwiZGF0YSI6bnVsbCwiZm9yY2UiOm51bGwsIndhcm1fc3RhcnQiOm51bGwsImNvZGUiOiJzaGEyNTY6NTUxMGRjODc0MGJmZjc4NTZiY2NlMTEwZTY5NWQzZmRjNWRjZWE2ZjIwYTM4ZGNjZjcxOTczODkxZWU3ZTNmYSIsInNldHRpbmdzIjp7InRyYWluIjp7Im51bV9ub2RlcyI6bnVsbCwicGFyYW1zIjp7ImVwb2NocyI6bnVsbCwiYmF0Y2hfc2l6ZSI6bnVsbCwibGVhcm5pbmdfcmF0ZSI6bnVsbCwic2VlZCI6bnVsbCwiZGF0YV9kaXIiOm51bGx9LCJyZWNpcGUiOiJmYXNoaW9uLW1uaXN0IiwicmVzb3VyY2VzX3Blcl9ub2RlIjp7ImdwdSI6bnVsbCwibWVtb3J5IjpudWxsfX0sImV2YWx1YXRlIjp7fSwiZXhwb3J0Ijp7ImZvcm1hdHMiOm51bGx9LCJwcm9tb3RlIjp7ImF0X2xlYXN0IjpudWxsLCJiZWF0X2N1cnJlbnQiOm51bGwsIm1ldHJpYyI6ImFjY3VyYWN5In19LCIkaW5wdXRzIjpbeyJwYXRoIjpbImFsaWFzIl0sInZhbHVlIjp7ImlucHV0IjoiYWxpYXMiLCJ0eXBlIjoic3RyIn19LHsicGF0aCI6WyJkYXRhIl0sInZhbHVlIjp7ImlucHV0IjoiZGF0YSIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbImZvcmNlIl0sInZhbHVlIjp7ImlucHV0IjoiZm9yY2UiLCJ0eXBlIjoiYm9vbCJ9fSx7InBhdGgiOlsid2FybV9zdGFydCJdLCJ2YWx1ZSI6eyJpbnB1dCI6Indhcm1fc3RhcnQiLCJ0eXBlIjoiYm9vbCJ9fSx7InBhdGgiOlsic2V0dGluZ3MiLCJ0cmFpbiIsIm51bV9ub2RlcyJdLCJ2YWx1ZSI6eyJpbnB1dCI6InNldHRpbmdzX3RyYWluX251bV9ub2RlcyIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInNldHRpbmdzIiwidHJhaW4iLCJwYXJhbXMiLCJlcG9jaHMiXSwidmFsdWUiOnsiaW5wdXQiOiJzZXR0aW5nc190cmFpbl9wYXJhbXNfZXBvY2hzIiwidHlwZSI6ImludCJ9fSx7InBhdGgiOlsic2V0dGluZ3MiLCJ0cmFpbiIsInBhcmFtcyIsImJhdGNoX3NpemUiXSwidmFsdWUiOnsiaW5wdXQiOiJzZXR0aW5nc190cmFpbl9wYXJhbXNfYmF0Y2hfc2l6ZSIsInR5cGUiOiJpbnQifX0seyJwYXRoIjpbInNldHRpbmdzIiwidHJhaW4iLCJwYXJhbXMiLCJsZWFybmluZ19yYXRlIl0sInZhbHVlIjp7ImlucHV0Ijoic2V0dGluZ3NfdHJhaW5fcGFyYW1zX2xlYXJuaW5nX3JhdGUiLCJ0eXBlIjoiZmxvYXQifX0seyJwYXRoIjpbInNldHRpbmdzIiwidHJhaW4iLCJwYXJhbXMiLCJzZWVkIl0sInZhbHVlIjp7ImlucHV0Ijoic2V0dGluZ3NfdHJhaW5fcGFyYW1zX3NlZWQiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJzZXR0aW5ncyIsInRyYWluIiwicGFyYW1zIiwiZGF0YV9kaXIiXSwidmFsdWUiOnsiaW5wdXQiOiJkYXRhIiwidHlwZSI6InN0ciJ9fSx7InBhdGgiOlsic2V0dGluZ3MiLCJ0cmFpbiIsInJlc291cmNlc19wZXJfbm9kZSIsImdwdSJdLCJ2YWx1ZSI6eyJpbnB1dCI6InNldHRpbmdzX3RyYWluX3Jlc291cmNlc19wZXJfbm9kZV9ncHUiLCJ0eXBlIjoiaW50In19LHsicGF0aCI6WyJzZXR0aW5ncyIsInRyYWluIiwicmVzb3VyY2VzX3Blcl9ub2RlIiwibWVtb3J5Il0sInZhbHVlIjp7ImlucHV0Ijoic2V0dGluZ3NfdHJhaW5fcmVzb3VyY2VzX3Blcl9ub2RlX21lbW9yeSIsInR5cGUiOiJzdHIifX0seyJwYXRoIjpbInNldHRpbmdzIiwiZXhwb3J0IiwiZm9ybWF0cyJdLCJ2YWx1ZSI6eyJpbnB1dCI6InNldHRpbmdzX2V4cG9ydF9mb3JtYXRzIiwidHlwZSI6Imxpc3QifX0seyJwYXRoIjpbInNldHRpbmdzIiwicHJvbW90ZSIsImF0X2xlYXN0Il0sInZhbHVlIjp7ImlucHV0Ijoic2V0dGluZ3NfcHJvbW90ZV9hdF9sZWFzdCIsInR5cGUiOiJmbG9hdCJ9fSx7InBhdGgiOlsic2V0dGluZ3MiLCJwcm9tb3RlIiwiYmVhdF9jdXJyZW50Il0sInZhbHVlIjp7ImlucHV0Ijoic2V0dGluZ3NfcHJvbW90ZV9iZWF0X2N1cnJlbnQiLCJ0eXBlIjoiYm9vbCJ9fV19
            data:
              componentInputParameter: data_dir
            force:
              componentInputParameter: force
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
            settings_export_formats:
              componentInputParameter: formats
            settings_promote_at_least:
              componentInputParameter: at_least
            settings_promote_beat_current:
              componentInputParameter: beat_current
            settings_train_num_nodes:
              componentInputParameter: num_nodes
            settings_train_params_batch_size:
              componentInputParameter: batch_size
            settings_train_params_epochs:
              componentInputParameter: epochs
            settings_train_params_learning_rate:
              componentInputParameter: learning_rate
            settings_train_params_seed:
              componentInputParameter: seed
            settings_train_resources_per_node_gpu:
              componentInputParameter: gpus
            settings_train_resources_per_node_memory:
              componentInputParameter: memory
            warm_start:
              componentInputParameter: warm_start
        taskInfo:
          name: fingerprint
  inputDefinitions:
    parameters:
      alias:
        defaultValue: production
        description: The name of the model in use. Training starts from it, and a
          better one takes it.
        isOptional: true
        parameterType: STRING
      at_least:
        defaultValue: 0.8
        description: The lowest accuracy that is promoted, from 0 to 1.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      batch_size:
        defaultValue: 100.0
        description: Images in one step on each process.
        isOptional: true
        parameterType: NUMBER_INTEGER
      beat_current:
        defaultValue: true
        description: A new model must also beat the one in use, on the same test images.
        isOptional: true
        parameterType: BOOLEAN
      data_dir:
        defaultValue: ''
        description: A folder or pvc:// path with the four Fashion-MNIST files. Empty
          fetches them.
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training images.
        isOptional: true
        parameterType: NUMBER_INTEGER
      force:
        defaultValue: false
        description: Train although nothing has changed.
        isOptional: true
        parameterType: BOOLEAN
      formats:
        defaultValue:
        - onnx
        description: Any of onnx, pt2 and safetensors.
        isOptional: true
        parameterType: LIST
      gpus:
        defaultValue: 0.0
        description: GPUs for each node. 0 asks for none.
        isOptional: true
        parameterType: NUMBER_INTEGER
      keep:
        defaultValue: 3.0
        description: How many runs' results stay, beside those that the alias has
          lately named.
        isOptional: true
        parameterType: NUMBER_INTEGER
      learning_rate:
        defaultValue: 0.1
        description: The peak learning rate.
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
      seed:
        defaultValue: 0.0
        description: Fixes the initial weights and the order of the images.
        isOptional: true
        parameterType: NUMBER_INTEGER
      warm_start:
        defaultValue: true
        description: Start from the weights of the model in use, and not from scratch.
        isOptional: true
        parameterType: BOOLEAN
  outputDefinitions:
    parameters:
      model_uri:
        parameterType: STRING
      promoted:
        parameterType: BOOLEAN
      reason:
        parameterType: STRING
      trained:
        parameterType: BOOLEAN
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
