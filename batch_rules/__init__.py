"""Batching rules that torch lacks or gets wrong. Importing this changes nothing.

with batch_rules.enabled():
    per_sample_grads = vmap(grad(loss), in_dims=(None, 0))(params, batch)

`batch_rules.vmap` turns them on for one call, and also follows Python control flow.
"""

from batch_rules.control_flow import vmap
from batch_rules.switch import covers, enabled, install, uninstall

__all__ = ["covers", "enabled", "install", "uninstall", "vmap"]
