"""The power rails of Jetson modules and Grace CPUs, as hwmon shows them."""


def jetson(sysfs, *monitors):
    """Add INA3221 monitors, each given as watts by rail."""
    for number, rails in enumerate(monitors):
        folder = sysfs.put(sysfs.root / f"class/hwmon/hwmon{number}", name="ina3221", in7_label="sum of shunt voltages")
        for channel, (label, watts) in enumerate(rails.items(), 1):
            files = {f"in{channel}_label": label, f"in{channel}_input": 5000, f"curr{channel}_input": watts * 200}
            sysfs.put(folder, **files)


def grace(sysfs, socket=0, **watts):
    """Add one socket's ACPI meters, given as watts by the first word of their description."""
    package = 36 + 1000 * socket  # Arm's ids are offsets into a firmware table
    sysfs.put(sysfs.cpus / f"cpu{socket}/topology", physical_package_id=package)
    for rail, rail_w in watts.items():
        monitor = sysfs.put(sysfs.root / f"class/hwmon/hwmon{len(list(sysfs.root.glob('class/hwmon/*')))}")
        files = {"power1_average": rail_w * 10**6, "power1_average_interval": 1000, "power1_is_battery": 0}
        sysfs.put(monitor / "device", name="power_meter", power1_oem_info=f"{rail} Power Socket {socket}", **files)
