"""What is already known of torch: findings, refusals and op names. Nothing here imports torch."""
