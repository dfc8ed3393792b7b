"""Services, the store and policies over REST."""

import numpy as np

from served import gated
from support import MOCK_SERVER, as_npy, from_npy, until


def test_a_model_is_started_called_scaled_and_stopped(api, reader):
    fields = {"name": "double", "model": "work:Times", "cores": 0}
    assert api.ask("POST", "services", fields, 201)["state"] == "starting"
    assert api.ask("POST", "services/double/call", 21) == 42
    assert api.ask("POST", "services", fields)["state"] == "ready"
    assert api.refused("POST", "services", fields | {"args": [3]}, 409)["field"] == "name"
    assert api.run({"function": "work:doubled", "args": [4]})["result"] == 8
    assert "TypeError" in api.refused("POST", "services/double/call", {"a": 1}, 424)["message"]
    assert api.ask("POST", "services/double/scale", {"replicas": 2})["wanted"] == 2
    until(lambda: reader.get("services/double")["ready"] == 2)
    assert api.ask("POST", "services/double/broadcast", {"method": "set", "args": [3]}) == ["set", "set"]
    assert api.ask("POST", "services/double/call", [1]) == [1, 1, 1]
    assert api.refused("POST", "services/double/scale", {"replicas": 0})["field"] == "replicas"
    until(lambda: reader.get("services")["double"]["answered"] == 4)
    assert 0 < reader.get("status")["services"]["double"]["mean_seconds"] < 60
    assert any(reader.get("timeline")["services"]["double"]["seconds"])
    assert api.ask("DELETE", "services/double")["state"] == "stopped"
    assert "was stopped" in api.refused("POST", "services/double/call", 1, 409)["message"]
    assert "Did you mean 'double'?" in api.refused("POST", "services/duble/call", 1, 404)["message"]


def test_a_server_holds_its_core_and_a_call_that_waits_too_long_is_withdrawn(api):
    wide = api.post(gated("never", cores=2))
    api.running(wide)
    api.ask("POST", "services", {"name": "mock", "command": MOCK_SERVER, "path": "/v1/completions"}, 201)
    assert api.refused("POST", "services/mock/call", {"prompt": "a"}, 408, wait=0.3)["field"] == "wait"
    api.ask("DELETE", f"tasks/{wide['id']}")
    assert api.get("services/mock", wait=60)["state"] == "ready" and api.get("status")["free"]["cores"] == 1
    assert isinstance(api.ask("POST", "services/mock/call", {"prompt": "a"}), dict)
    assert api.refused("POST", "tasks", gated("never", cores=2))["field"] == "cores"
    api.ask("DELETE", "services/mock")
    assert api.get("status")["free"]["cores"] == 2


def test_mistakes_in_a_service_name_their_field(api):
    for fields, field in [
        ({"model": "work:Times"}, "name"),
        ({"name": "a b", "model": "work:Times"}, "name"),
        ({"name": "m", "model": "work:Tims"}, "model"),
        ({"name": "m", "model": "work:Times", "replica": 1}, "replica"),
        ({"name": "m", "model": "work:Times", "gpus": 1}, "gpus"),
        ([], "body"),
    ]:
        assert api.refused("POST", "services", fields)["field"] == field


def test_a_service_that_fails_is_its_clients_concern(api):
    api.ask("POST", "services", {"name": "broken", "command": "false {port}", "restarts": 0}, 201)
    found = api.get("services/broken", wait=60)
    assert found["state"] == "failed" and "code 1" in found["cause"]
    assert "code 1" in api.refused("POST", "services/broken/call", 1, 409)["message"]


def test_the_store_is_shared_with_tasks(api, reader):
    waiting = api.post({"function": "work:take", "args": ["in/1"]})
    api.ask("PUT", "store/in/1", {"T": [1.5]}, 204)
    assert api.ended(waiting)["result"] == reader.get("store/in/1") == {"T": [1.5]}
    api.post({"function": "work:give", "args": ["out"]})
    assert reader.get("store/out", wait=60) == [0, 1, 2]
    assert from_npy(reader.http.get("/v1/store/out", headers={"Accept": "application/x-npy"}).content).tolist() == [
        0,
        1,
        2,
    ]
    api.http.put("/v1/store/array", content=as_npy(np.ones((300, 300))))
    assert np.sum(api.get("store/array")) == 90_000
    api.http.put("/v1/store/raw", content=b"\xff", headers={"Content-Type": "application/octet-stream"})
    assert reader.http.get("/v1/store/raw").content == b"\xff"
    api.ask("DELETE", "store/raw", status=204)
    assert api.refused("GET", "store/raw", status=404, wait=0.1)["field"] == "key"
    assert api.refused("PUT", "store/", 1)["field"] == "key"


def test_a_budget_is_set_and_holds_tasks_back(api):
    assert set(api.get("policies")["policies"]) == {"order", "scale"} and api.get("status")["budget_watts"] is None
    for body, field in [({"power_budjet": {}}, "power_budjet"), ({"watchdog": {"stall": 5}}, "watchdog"), ({}, "body")]:
        assert api.refused("PUT", "policies", body)["field"] == field
    budget = {"watts": "250 W", "node_watts": 100, "core_watts": 100}
    found = api.ask("PUT", "policies", {"power_budget": budget, "fair_share": {"weights": {"a": 2}}})
    assert found["budget_watts"] == 250 and found["policies"]["order"].startswith("FairShare")
    first, second = api.post([gated("never")] * 2)
    api.running(first)
    assert "budget" in api.get(f"tasks/{second['id']}")["why"] and api.get("status")["watts"] == 200
    until(lambda: "power" in [share["cause"] for share in api.get("timeline")["shares"]])
    api.ask("PUT", "policies", {"power_budget": budget | {"watts": 400}})
    api.running(second)
    until(lambda: (power := api.get("timeline")["power"]) and power["budget"][-1] == 400)
    assert api.get("timeline")["power"]["watts"][0] is None
    for task in (first, second):
        api.ask("DELETE", f"tasks/{task['id']}")


def test_a_broadcast_to_a_service_that_waits_for_cores_does_not_hold_its_client(api):
    blocker = api.post(gated("never", cores=2))
    api.running(blocker)
    api.ask("POST", "services", {"name": "late", "model": "work:Times"}, 201)
    error = api.refused("POST", "services/late/broadcast", {"method": "set", "args": [5]}, 408, wait=0.1)
    assert "each will still get it" in error["message"]
    api.ask("DELETE", f"tasks/{blocker['id']}")
    assert api.ask("POST", "services/late/call", 3) == 15
    api.ask("DELETE", "services/late")
