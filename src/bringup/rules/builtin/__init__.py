"""The rules that ship with bringup. Each file here is found by itself, as the family of its name."""

# Before raising this, read what the later opsets changed in each operator that a rule matches or makes.
NEWEST_OPSET = 29
