"""What is already known of torch: root causes, advice and op names. Nothing imports torch."""
