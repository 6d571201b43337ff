"""Running compiled code elsewhere: under qemu, over ssh, or through TVM's RPC server and tracker."""
