"""What each check asks: its name, its stack of transforms and its cases."""
