import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

from worldreps.data import draw
from worldreps.editing import add_cities, move_cities, remove_cities, scatter_cities
from worldreps.errors import InputError
from worldreps.task import TASKS
from worldreps.world import add_atlantis, made_up_world, named_world, real_world


def test_the_real_world():
    cities = real_world().cities
    assert len(cities) == cities.id.nunique() == 5075 and cities.id.between(1000, 9999).all()
    assert cities.x.tolist() == [round(10 * lon) for lon in cities.lon]
    assert cities.y.tolist() == [round(10 * lat) for lat in cities.lat]
    assert cities.region.nunique() == 13
    region = cities.drop_duplicates("name").set_index("name").region
    expected = {
        "Windhoek": "Africa",
        "Havana": "North America",
        "Moscow": "Eastern Europe",
        "Dhaka": "India",
        "Tehran": "Middle East",
        "Tashkent": "Central Asia",
        "Manila": "Southeast Asia",
        "Sydney": "Oceania",
    }
    assert region[list(expected)].to_dict() == expected


def test_ids_say_nothing_of_place_or_size():
    cities = real_world().cities.reset_index()
    assert cities[["index", "x", "y"]].corrwith(cities.id).abs().max() < 0.05


def test_the_papers_ids_may_start_with_zero():
    world = add_atlantis(real_world(leading_zeros=True))
    assert len(set(world.ids)) == 5175 and 0.08 < (world.ids < 1000).mean() < 0.12
    assert world.label(int(world.ids.argmin())).startswith("c_000")


def test_atlantis():
    island = add_atlantis(real_world(), 2000).within("Atlantis").cities[["lon", "lat"]]
    assert np.allclose(island.mean(), [-35, 35], atol=0.2) and np.allclose(island.std(), 3, atol=0.2)


@pytest.mark.parametrize("kind", ["uniform", "grid", "clusters"])
def test_a_made_up_world_has_its_shape(kind):
    world = made_up_world(kind, 500)
    nearest = KDTree(world.xy).query(world.xy, 2)[0][:, 1]
    by_chance = 0.5 * np.sqrt(3000 * 1500 / 500)  # Clark and Evans's mean distance to a nearest neighbour
    low, high = {"uniform": (0.9, 1.1), "grid": (1.8, 2.1), "clusters": (0, 0.5)}[kind]
    assert low < nearest.mean() / by_chance < high and len(set(world.ids)) == 500 and len(set(world.regions)) >= 8
    assert world.fingerprint() == made_up_world(kind, 500).fingerprint() != made_up_world(kind, 500, 1).fingerprint()


def test_edits_leave_the_other_cities_and_the_original_alone(world):
    before = world.fingerprint()
    places = pd.DataFrame({"name": ["Nan", "Mu"], "lon": ["100.78", -170], "lat": [18.78, 0], "region": ["Siam", None]})
    edited = scatter_cities(add_cities(move_cities(world, [3], north=-1.5), places), 500, spread=60)
    assert edited.regions[200:202].tolist() == ["Siam", "Atlantis"] and edited.xy[200].tolist() == [1008, 188]
    assert len(set(edited.ids)) == 702 and (np.abs(edited.xy) <= [1800, 900]).all()
    assert (edited.xy[3] - world.xy[3]).tolist() == [0, -15] and world.fingerprint() == before
    assert remove_cities(edited, [3, *range(200, 702)]).fingerprint() == remove_cities(world, 3).fingerprint()


def test_impossible_edits_are_refused(world):
    place = pd.DataFrame({"name": ["Mu"], "lon": [0], "lat": [0]})
    for edit, cause in [
        (lambda: add_cities(world, place.drop(columns="lat")), "lack lat"),
        (lambda: add_cities(world, place.assign(lat="north")), "off the map"),
        (lambda: add_cities(world, place[:0]), "not 0"),
        (lambda: scatter_cities(world, 10**12), "has room for"),
        (lambda: scatter_cities(world, 1, spread=-1), "spread=-1"),
        (lambda: move_cities(world, [200]), "rows up to 199"),
        (lambda: move_cities(world, "Paris"), "by a mask"),
        (lambda: remove_cities(world, world.regions == "Mu"), "picks no city"),
    ]:
        with pytest.raises(InputError, match=cause):
            edit()


@pytest.mark.parametrize("kind", ["scattered", "uniform", "ring", "sphere", "tree"])
def test_each_further_island_has_new_places_ids_and_names(kind):
    world, add = (real_world(200), scatter_cities) if kind == "scattered" else (named_world(kind), add_atlantis)
    for count in 12, 30, 12:
        earlier = set(map(tuple, world.latent[200:]))
        world = add(world, count)
        assert not earlier & set(map(tuple, world.latent[-count:]))
    assert len(set(world.ids)) == 254 and len(set(world["name"][200:])) == 54


@pytest.mark.parametrize("rows", [0, None, [99], [True, False], [0.5], [[0, 1]], "Japan"])
def test_a_subset_needs_a_mask_or_a_list_of_rows(rows):
    for whole in (world := real_world(20)), draw(world, TASKS["distance"], 20):
        assert len(whole.subset([0])) == 1
        with pytest.raises(InputError, match="mask of 20 flags"):
            whole.subset(rows)
