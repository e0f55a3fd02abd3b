# Alert rules for windowfit's metrics. The thresholds and the 50-call minimum are those of `windowfit alerts`.
groups:
  - name: windowfit
    rules:
      - alert: WindowfitRepliesCutOff
        expr: |
          sum by (model) (increase(windowfit_stops_total{stop="length"}[1h]))
            / (sum by (model) (increase(windowfit_stops_total[1h])) >= 50) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the replies of {{ $labels.model }} end at their output limit"
          description: Use a larger output tier or limit. `windowfit advice` proposes one.

      - alert: WindowfitOverflows
        expr: |
          sum by (model) (increase(windowfit_overflows_total[1h]))
            / (sum by (model) (increase(windowfit_calls_total[1h])) >= 50) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The provider turns down requests to {{ $labels.model }} as too long"
          description: Set window and tokenizer for this model, or raise margin.

      - alert: WindowfitSilentCuts
        expr: |
          sum by (model) (increase(windowfit_silent_cuts_total[1h]))
            / (sum by (model) (increase(windowfit_calls_total[1h])) >= 50) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The server of {{ $labels.model }} cuts prompts without an error"
          description: Set window to the server's real context length, or give the server a longer one.

      - alert: WindowfitRefusals
        expr: |
          sum by (model) (increase(windowfit_calls_total{outcome="refused"}[1h]))
            / (sum by (model) (increase(windowfit_calls_total[1h])) >= 50) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} are refused before sending"
          description: Shorten the instructions or the question, raise max_input, or add fallback_models.

      - alert: WindowfitSectionOftenCut
        expr: |
          sum by (model, section) (increase(windowfit_cut_calls_total[1h]))
            / on (model) group_left () (sum by (model) (increase(windowfit_calls_total[1h])) >= 50) > 0.3
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} have {{ $labels.section }} cut"
          description: For documents, improve retrieval. For history, add a summariser. Or raise the budget.

      - alert: WindowfitRecordsLost
        expr: increase(windowfit_lost_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost call records"
          description: The store is down, full or too slow. The log of the process says which.

      - alert: WindowfitStoreBehind
        expr: windowfit_pending_records > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} records wait in the memory of {{ $labels.instance }}"
          description: Restore the store before 20,000 are waiting, and do not restart the process until then.
