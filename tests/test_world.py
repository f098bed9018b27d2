import numpy as np
import pandas as pd
import pytest

from worldreps import _places
from worldreps.editing import add_cities, move_cities, remove_cities, scatter_cities
from worldreps.errors import InputError
from worldreps.world import add_atlantis, read_world, real_world

CLEAN = "name,lat,lon\nKöln,50.93,6.95\nNan,18.78,100.78\nNA,-22.56,17.08\nQuito,-0.23,-78.52\n"


def read(tmp_path, content):
    path = tmp_path / "cities.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_world(path)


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


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",,\n\n"),
        CLEAN.replace("-", "\u2212"),
        CLEAN.replace("ö", "o\u0308"),
        CLEAN.replace("-78.52", "78.52° W").replace("50.93", '"50,93"'),
        CLEAN.replace("name,lat,lon", '"City","Latitude (deg)",LNG'),
        "My cities, 2026\n\n" + CLEAN,
        "\n".join(",".join(["x", *line.split(",")[::-1]]) for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    cities = read(tmp_path, content).cities
    assert cities.name.tolist() == ["Köln", "Nan", "NA", "Quito"]
    assert cities[["x", "y"]].values.tolist() == [[70, 509], [1008, 188], [171, -226], [-785, -2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("name,lat,lon\n", "no cities"),
        ("name,lat\nA,1\n", "no column called lon"),
        ("name,lat,lat,lon\nA,1,2,3\n", "once each"),
        (CLEAN + "A,123,4\n", "line 6: the latitude 123 is outside -90 to 90"),
        (CLEAN + "A,12,-181\n", "line 6: the longitude -181 is outside"),
        (CLEAN + "A,nan,4\n", "line 6: the latitude 'nan' is not a number"),
        (CLEAN + "A,4 E,4\n", "the latitude '4 E' is not a number"),
        (CLEAN + "A,1\n", "line 6: the longitude '' is not a number"),
        (CLEAN + "Total,46.92,46.29\n", "line 6: 'Total' looks like a spreadsheet's summary"),
        (CLEAN + ",1,2\n", "line 6: the name is empty"),
        (CLEAN + "A,47,1234,8,5\n", "line 6: it has more cells"),
        (CLEAN.replace("Nan", '"Nan').replace("Quito", 'Quito"'), "line 3: a quoted cell runs over"),
        ("name,lat,lon,note,source\nKöln,50,93,6,95,,\n", "line 2: it has more cells"),
        ('name,lat,lon\n"Paris,48.85,2.35\n"Rome",41.9,12.5\n', "line 2: a quoted cell runs over"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_repeated_names_and_places_are_kept(tmp_path):
    world = read(tmp_path, CLEAN + "Nan,18.78,100.78\n")
    assert len(set(world.ids)) == 5


def test_a_world_too_fine_for_the_grid_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="share 1 points"):
        read(tmp_path, "name,lat,lon\n" + "".join(f"p{i},50.00{i},7.00{i}\n" for i in range(9)))


def test_a_large_world_gets_longer_ids_up_to_a_limit(tmp_path, monkeypatch):
    content = "name,lat,lon\n" + "".join(f"p{i},{i % 90},{i // 90}\n" for i in range(9000))
    world = add_atlantis(read(tmp_path, content))
    assert len(set(world.ids)) == 9100 and len(world.label(0)) == len("c_12345")
    monkeypatch.setattr(_places, "MAX_ROWS", 8999)
    with pytest.raises(InputError, match="limit of 8,999 rows"):
        read(tmp_path, content)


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
