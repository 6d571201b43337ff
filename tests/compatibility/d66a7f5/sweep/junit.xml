<testsuites name="bringup sweep">
  <testsuite name="ort" tests="1" failures="1" errors="0" skipped="0">
    <testcase classname="ort" name="examples/scorer.onnxtxt" time="1.021">
      <failure type="fault" message="'scores': 2 of 2 values differ; at [1] expected -3, got -15">Transpose + MatMul: wrong-value examples-scorer-onnxtxt-01b081/ort/fault-1-Transpose-MatMul</failure>
    </testcase>
  </testsuite>
</testsuites>
