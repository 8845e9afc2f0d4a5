from autotune.space.stages import futile
from autotune.surrogate.data import Situation

START = {"gpu_cap_w": 300, "cpu_cap_w": 300, "dram_cap_w": 60}
WATTS = {"gpu-0": 100, "package-0": 100, "dram-0": 20}


def test_a_cap_far_above_the_mean_draw_is_futile_except_on_a_gpu_whose_bursts_may_meet_it():
    settings = [{"gpu_cap_w": 250}, {"cpu_cap_w": 250}, {"cpu_cap_w": 100}, {"dram_cap_w": 40}]
    assert futile(settings, Situation(START, {}, 1, WATTS)) == [False, True, False, True]


def test_every_knob_of_an_idle_gpu_is_futile():
    idle = Situation(START, {}, 1, WATTS, {"gpu_busy": 0})
    assert futile([{"gpu_cap_w": 90}, {"cpu_cap_w": 90}], idle) == [True, False]
