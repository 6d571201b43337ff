<testsuites name="bringup sweep">
  <testsuite name="ort" tests="1" failures="1" errors="0" skipped="0">
    <testcase classname="ort" name="transposed-product" time="0.000">
      <failure type="fault" message="'v3': 8 of 8 values differ; at [0, 0, 0] expected 18, got 10">Transpose + MatMul: wrong-value cases/transposed-product-27/fault-1-Transpose-MatMul
Transpose + Div + MatMul: wrong-value cases/transposed-product-141/fault-1-Transpose-Div-MatMul
Transpose + Mul + MatMul: wrong-value cases/transposed-product-206/fault-1-Transpose-Mul-MatMul
Transpose + Gemm: compile-error cases/transposed-product-216/fault-1-Transpose-Gemm</failure>
    </testcase>
  </testsuite>
</testsuites>
