BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'job-edp-3f07ec117577');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'autotune','{"format": 1, "workload": "job", "fingerprint": "job", "shapes": [], "hardware": {"gpu": "1 x virtual"}, "energy_source": "simulated", "objective": "edp", "family": null, "command": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.337644Z"}}');
INSERT INTO "study_user_attributes" VALUES(2,1,'autotune:failure:gpu_clock_mhz=990','{"setting": {"gpu_clock_mhz": 990}, "reason": "the job was killed by signal 6 (Aborted)", "software": {"driver": null, "frameworks": {}, "variables": {}}}');
INSERT INTO "study_user_attributes" VALUES(3,1,'autotune:curve','{"start": {"gpu_clock_mhz": 1410}, "limits": {"gpu_clock_mhz": [510.0, 1410.0]}, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "points": [{"setting": {"gpu_clock_mhz": 1050}, "time_ratio": 1.175699837298721, "power_ratio": 0.530041292853943, "error": 0.002}, {"setting": {"gpu_clock_mhz": 1170}, "time_ratio": 1.1096530161525653, "power_ratio": 0.6567926701626609, "error": 0.004022529083410432}, {"setting": {"gpu_clock_mhz": 1110}, "time_ratio": 1.1349620609599087, "power_ratio": 0.5853262910262352, "error": 0.0036087311591270098}], "shape": {"gpu": {"fixed_share": -2.439, "memory_balance": -0.064, "overlap": 0.568, "static_share": -1.041, "memory_power": -0.5, "clocked_power": -0.469, "bend": 1.001, "voltage_rise": -0.605, "curvature": 0.122, "burst": -2.3, "held_back": -4.272, "floor": -1.0, "host_share": 0.0}}}');
INSERT INTO "study_user_attributes" VALUES(4,1,'autotune:recommendation','{"schema": 1, "study": "job-edp-3f07ec117577", "workload": "job", "verdict": "change", "setting": {"gpu_clock_mhz": 1050}, "change": {"edp": {"ratio": 0.7301142582856137, "low": 0.7134631343145794, "high": 0.7471539936875178}, "time": {"ratio": 1.1720894128627202, "low": 1.1581800644834113, "high": 1.1861658077819148}, "energy": {"ratio": 0.6229168613530747, "low": 0.615017454163519, "high": 0.6309177301085159}, "objective": {"ratio": 0.7301142582856137, "low": 0.7134631343145794, "high": 0.7471539936875178}}, "confirmed": true, "rejected": null, "objective": "edp", "max_slowdown": null, "static_power_w": 0.0, "gain_vanishes_at_w": 217.87244479840564, "trials": 5, "trials_reused": 0, "failed_settings": [{"gpu_clock_mhz": 990}], "robustness": null, "payback": null, "energy_source": "simulated", "hardware": {"gpu": "1 x virtual"}, "start": {"gpu_clock_mhz": 1410}, "searched": {"gpu_clock_mhz": 15}, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "steps": "autotune.step() markers", "notes": ["The gain vanishes if the rest of the node, which no meter covers, draws 218 W.", "Warning: that is plausible. If the node is yours alone, count it with --static-power WATTS."], "commands": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.839136Z"}}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'gpu_clock_mhz',1410.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(2,2,'gpu_clock_mhz',990.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(3,3,'gpu_clock_mhz',1050.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(4,4,'gpu_clock_mhz',1170.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(5,5,'gpu_clock_mhz',1110.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(6,6,'gpu_clock_mhz',1050.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(7,7,'gpu_clock_mhz',1410.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(8,8,'gpu_clock_mhz',1410.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(9,9,'gpu_clock_mhz',1050.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(10,10,'gpu_clock_mhz',1050.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(11,11,'gpu_clock_mhz',1410.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(12,12,'gpu_clock_mhz',1410.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
INSERT INTO "trial_params" VALUES(13,13,'gpu_clock_mhz',1050.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0, "high": 1410.0, "log": false}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'autotune','{"id": "6c8ec3566fa24552b318ce2d37ad1625", "phase": "baseline", "setting": {}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.363295Z"}}');
INSERT INTO "trial_user_attributes" VALUES(2,2,'autotune:claim','{"id": "a5e740be6f8d433eb25a8737b156284a", "setting": {"gpu_clock_mhz": 990}, "start": {"gpu_clock_mhz": 1410}, "until": 1798207347.3571854, "pid": 9295, "pid_space": "node pid:[4026531836]"}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'autotune','{"id": "a5e740be6f8d433eb25a8737b156284a", "phase": "search", "setting": {"gpu_clock_mhz": 990}, "start": {"gpu_clock_mhz": 1410}, "measured": null, "failure": "the job was killed by signal 6 (Aborted)", "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.429303Z"}}');
INSERT INTO "trial_user_attributes" VALUES(4,3,'autotune:claim','{"id": "1e8c9a76a47843dab8d96be9e90aea51", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "until": 1798207347.3993545, "pid": 9295, "pid_space": "node pid:[4026531836]"}');
INSERT INTO "trial_user_attributes" VALUES(5,3,'autotune','{"id": "1e8c9a76a47843dab8d96be9e90aea51", "phase": "search", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.058702430530292164, "watts": {"gpu-0": 160.09380566510248}, "time_error": 0.004033611459158857, "power_error": 0.0038834626545020882, "counters": {}, "duration_s": 1.056643749545259}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.469995Z"}}');
INSERT INTO "trial_user_attributes" VALUES(6,4,'autotune:claim','{"id": "cc8f8114877045cc9e5024048dcd99f1", "setting": {"gpu_clock_mhz": 1170}, "start": {"gpu_clock_mhz": 1410}, "until": 1798207347.4357514, "pid": 9295, "pid_space": "node pid:[4026531836]"}');
INSERT INTO "trial_user_attributes" VALUES(7,4,'autotune','{"id": "cc8f8114877045cc9e5024048dcd99f1", "phase": "search", "setting": {"gpu_clock_mhz": 1170}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.055323133596989225, "watts": {"gpu-0": 198.19035462380685}, "time_error": 0.004022529083410432, "power_error": 0.003, "counters": {}, "duration_s": 1.0511395383427953}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.505749Z"}}');
INSERT INTO "trial_user_attributes" VALUES(8,5,'autotune:claim','{"id": "c24fc187bd564f2bba9340bebfb73cb7", "setting": {"gpu_clock_mhz": 1110}, "start": {"gpu_clock_mhz": 1410}, "until": 1798207347.4693196, "pid": 9295, "pid_space": "node pid:[4026531836]"}');
INSERT INTO "trial_user_attributes" VALUES(9,5,'autotune','{"id": "c24fc187bd564f2bba9340bebfb73cb7", "phase": "search", "setting": {"gpu_clock_mhz": 1110}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.05658494755748617, "watts": {"gpu-0": 176.62503017945855}, "time_error": 0.0036087311591270098, "power_error": 0.004492448254075361, "counters": {}, "duration_s": 1.018529056034751}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.539134Z"}}');
INSERT INTO "trial_user_attributes" VALUES(10,6,'autotune','{"id": "1fafbf717c05439ca336fab6401a81b5", "phase": "confirm", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.05916450269654744, "watts": {"gpu-0": 159.80833611964843}, "time_error": 0.005640700154741319, "power_error": 0.005309407583510219, "counters": {}, "duration_s": 1.0057965458413065}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.561188Z"}}');
INSERT INTO "trial_user_attributes" VALUES(11,7,'autotune','{"id": "3dd73d8b3b074a2caf507978bbbd6ab3", "phase": "confirm", "setting": {}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.05005377402318913, "watts": {"gpu-0": 301.2620861567894}, "time_error": 0.004413047215352528, "power_error": 0.005176069176616803, "counters": {}, "duration_s": 1.0010754804637827}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.571818Z"}}');
INSERT INTO "trial_user_attributes" VALUES(12,8,'autotune','{"id": "3b7277a261394b6880a3e72528ac01c3", "phase": "confirm", "setting": {}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.049915923768436087, "watts": {"gpu-0": 301.7676676044351}, "time_error": 0.004066890185086542, "power_error": 0.003324186690267685, "counters": {}, "duration_s": 1.0482343991371579}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.581352Z"}}');
INSERT INTO "trial_user_attributes" VALUES(13,9,'autotune','{"id": "57041afc9fde4755bfd56159fc039ec7", "phase": "confirm", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.05826357058175328, "watts": {"gpu-0": 160.0512721083636}, "time_error": 0.0034458640262739534, "power_error": 0.004270049912564181, "counters": {}, "duration_s": 1.048744270471559}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.591825Z"}}');
INSERT INTO "trial_user_attributes" VALUES(14,10,'autotune','{"id": "4847e87c9f294e8d929eb29defa248df", "phase": "confirm", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.05855613516147981, "watts": {"gpu-0": 159.7756845680894}, "time_error": 0.0045154334544981285, "power_error": 0.00596942137847963, "counters": {}, "duration_s": 1.0540104329066367}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.603188Z"}}');
INSERT INTO "trial_user_attributes" VALUES(15,11,'autotune','{"id": "f9f4baef89bf4aec9774c2e4fd66879b", "phase": "confirm", "setting": {}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.050090168679594885, "watts": {"gpu-0": 298.73141111175556}, "time_error": 0.004513934404698329, "power_error": 0.004036025284226427, "counters": {}, "duration_s": 1.0018033735918976}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.615316Z"}}');
INSERT INTO "trial_user_attributes" VALUES(16,12,'autotune','{"id": "2622f5ba13264b5a9f722e9d51bb4fe2", "phase": "confirm", "setting": {}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.049905988946205425, "watts": {"gpu-0": 301.76553111106915}, "time_error": 0.0046592850421423165, "power_error": 0.00380437713735711, "counters": {}, "duration_s": 1.048025767870314}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.628102Z"}}');
INSERT INTO "trial_user_attributes" VALUES(17,13,'autotune','{"id": "19c70e5135a84a6492b6c2ee1afde9ad", "phase": "confirm", "setting": {"gpu_clock_mhz": 1050}, "start": {"gpu_clock_mhz": 1410}, "measured": {"time_s": 0.058397378931200845, "watts": {"gpu-0": 159.98373595751494}, "time_error": 0.0037604179837853772, "power_error": 0.0051575418045580156, "counters": {}, "duration_s": 1.0511528207616152}, "failure": null, "baseline": {"time_s": 0.049856245863961944, "watts": {"gpu-0": 301.754821007249}, "time_error": 0.0050622124306624276, "power_error": 0.0050448511842264504, "counters": {}, "duration_s": 1.0469811631432009}, "meters": [], "origin": {"user": "user", "host": "node", "software": {"driver": null, "frameworks": {}, "variables": {}}, "at": "2026-12-25T13:57:06.637884Z"}}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,1.0,'FINITE');
INSERT INTO "trial_values" VALUES(2,3,0,7.35518043183564507181e-01,'FINITE');
INSERT INTO "trial_values" VALUES(3,4,0,8.0872839786999561884e-01,'FINITE');
INSERT INTO "trial_values" VALUES(4,5,0,7.53981552850772063223e-01,'FINITE');
INSERT INTO "trial_values" VALUES(5,6,0,7.45810515797050488373e-01,'FINITE');
INSERT INTO "trial_values" VALUES(6,7,0,1.0062937427531226664e+00,'FINITE');
INSERT INTO "trial_values" VALUES(7,8,0,1.00243810687725232178e+00,'FINITE');
INSERT INTO "trial_values" VALUES(8,9,0,7.24369170760024605471e-01,'FINITE');
INSERT INTO "trial_values" VALUES(9,10,0,7.3040229988078542167e-01,'FINITE');
INSERT INTO "trial_values" VALUES(10,11,0,9.99292239346896926655e-01,'FINITE');
INSERT INTO "trial_values" VALUES(11,12,0,1.00203201946344466755e+00,'FINITE');
INSERT INTO "trial_values" VALUES(12,13,0,7.27393105111792559469e-01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 13:57:06.366548','2026-12-25 13:57:06.366548');
INSERT INTO "trials" VALUES(2,1,1,'FAIL','2026-12-25 13:57:06.417884','2026-12-25 13:57:06.439552');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-25 13:57:06.459985','2026-12-25 13:57:06.479341');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-25 13:57:06.496382','2026-12-25 13:57:06.514656');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2026-12-25 13:57:06.529953','2026-12-25 13:57:06.547123');
INSERT INTO "trials" VALUES(6,5,1,'COMPLETE','2026-12-25 13:57:06.563620','2026-12-25 13:57:06.563620');
INSERT INTO "trials" VALUES(7,6,1,'COMPLETE','2026-12-25 13:57:06.573984','2026-12-25 13:57:06.573984');
INSERT INTO "trials" VALUES(8,7,1,'COMPLETE','2026-12-25 13:57:06.583476','2026-12-25 13:57:06.583476');
INSERT INTO "trials" VALUES(9,8,1,'COMPLETE','2026-12-25 13:57:06.594979','2026-12-25 13:57:06.594979');
INSERT INTO "trials" VALUES(10,9,1,'COMPLETE','2026-12-25 13:57:06.606150','2026-12-25 13:57:06.606150');
INSERT INTO "trials" VALUES(11,10,1,'COMPLETE','2026-12-25 13:57:06.618429','2026-12-25 13:57:06.618429');
INSERT INTO "trials" VALUES(12,11,1,'COMPLETE','2026-12-25 13:57:06.630277','2026-12-25 13:57:06.630277');
INSERT INTO "trials" VALUES(13,12,1,'COMPLETE','2026-12-25 13:57:06.640277','2026-12-25 13:57:06.640277');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
