"""Side effects: processes, samplers, load, engine installs and checks of the machine."""
