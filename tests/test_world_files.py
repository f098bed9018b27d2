"""World files, as people save them."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import haversine_distances

from worldreps.errors import InputError
from worldreps.world import Plane, _sheets, add_atlantis, read_world, real_world
from worldreps.world._places import read_places

CLEAN = "name,lat,lon\nKöln,50.93,6.95\nNan,18.78,100.78\nNA,-22.56,17.08\nQuito,-0.23,-78.52\n"
ROWS = [["name", "lat", "lon"], *([n, float(a), float(b)] for n, a, b in csv.reader(CLEAN.splitlines()[1:]))]
SOLID = "name,x,y,z\nA,1,2,3\nB,4,5,6\n"
POINT = {"type": "Point", "coordinates": [45.4, -75.7]}
SWAPPED = json.dumps([{"type": "Feature", "properties": {"lat": 45.4, "lon": -75.7}, "geometry": POINT}])


def written(tmp_path, content):
    path = tmp_path / "cities.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(tmp_path, content, columns=""):
    return read_world(written(tmp_path, content), columns=columns)


def workbook(**sheets):
    book, saved = Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def geojson(rows):
    features = [
        {"type": "Feature", "properties": {"NAME": name}, "geometry": {"type": "Point", "coordinates": [lon, lat, 9]}}
        for name, lat, lon in rows[1:]
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def geonames(rows):
    rest = "P\tPPL\tDE\t\t07\t\t\t\t1000\t\t58\tEurope/Berlin\t2024-01-01"
    return "".join(f'{n}\t{name}\tx\t"a,b\t{lat}\t{lon}\t{rest}\n' for n, (name, lat, lon) in enumerate(rows[1:], 1))


def zipped(files):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return saved.getvalue()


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
        CLEAN.replace("name", "Ort"),
        CLEAN.replace("-22.56", "22°33′36″S"),
        workbook(notes=[["Nothing here"]], cities=[["My cities"], [], *([None, *row] for row in ROWS), [], [" "]]),
        workbook(cities=[[str(cell).replace(".", ",") for cell in row] for row in ROWS]),
        geojson(ROWS),
        geojson(ROWS).replace("{", '{"crs": {"properties": {"name": "EPSG::7844"}}, ', 1),
        CLEAN.replace("lon\n", "lon,address\n").replace("6.95", '6.95,"12 High St, Flat 2, Leeds\nUK"'),
        geojson(ROWS).encode("utf-16"),
        geonames(ROWS),
        zipped({"readme.txt": "About this dump", "DE.txt": geonames(ROWS)}),
        "My cities, 2026\n\n" + CLEAN,
        "\n".join(",".join(["x", *line.split(",")[::-1]]) for line in CLEAN.splitlines()),
    ],
    ids=lambda value: repr(value)[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    world = read(tmp_path, content)
    assert (cities := world.cities).equals(read(tmp_path, CLEAN).cities)
    assert cities.name.tolist() == ["Köln", "Nan", "NA", "Quito"]
    assert cities[["x", "y"]].values.tolist() == [[70, 509], [1008, 188], [171, -226], [-785, -2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("name,lat,lon\n", "no cities"),
        ("name,lat\nA,1\n", "no column called lon"),
        ("name,lat,lat,lon\nA,1,2,3\n", "could each be lat"),
        (CLEAN + "A,123,4\n", "line 6: the latitude 123 is outside -90 to 90"),
        (CLEAN + "A,12,-181\n", "line 6: the longitude -181 is outside"),
        (CLEAN + "A,12,181\n", "negative, and yet some are over 180, in line 6"),
        (CLEAN + "A,33 52,4\n", "the latitude '33 52' is not a number"),
        (CLEAN + "A,0,0\nB,0.0,0.000\n", "2 places at 0, 0, .* lines 6, 7"),
        ("lat,lon\n" + "".join(f"40.{i},-3.{i}\n" for i in range(9)) + "0,0\n", "1 place at 0, 0, .* line 11"),
        ("x,y\n0,0\n" + "".join(f"50{i}000,400{i}000\n" for i in range(9)), "1 place at 0, 0, .* line 2"),
        (SWAPPED, "latitude first, going by the properties of feature 1"),
        (CLEAN + "A,nan,4\n", "line 6: the latitude 'nan' is not a number"),
        (CLEAN + "A,4 E,4\n", "the latitude '4 E' is not a number"),
        (CLEAN + "A,1\n", "line 6: the longitude '' is not a number"),
        (CLEAN + "Total,46.92,46.29\n", "line 6: 'Total' looks like a spreadsheet's summary"),
        (CLEAN + "Mean (4 cities):,1,2\n", "looks like a spreadsheet's summary"),
        ("name,lat,NS,lon\nA,13.5,S,17\nB,2,N,3\n", "line 1: 'lat' has no signs"),
        ("name,lat,Longitude (°W)\nA,13.5,17\n", "says west"),
        ("name\tx\ty\nA\t2.587\t836\n", "may have decimals or thousands"),
        (CLEAN + ",1,2\n", "line 6: the name is empty"),
        (CLEAN + "A,47,1234,8,5\n", "line 6: it has more cells"),
        (CLEAN.replace("Nan", '"Nan').replace("Quito", 'Quito"'), "line 3: a quoted cell runs over"),
        ("name,lat,lon,note,source\nKöln,50,93,6,95,,\n", "line 2: it has more cells"),
        ("name,lat,lon,note,source\nKöln,50,93,6,95\n", "line 2: the place may be at 50,93 and 6,95"),
        ("lon,lat,name,note,source\n-3,7,40,42,Madrid\n", "line 2: the place may be at 40,42 and -3,7"),
        ("name,lat,lon,note,source\nQuito,-0,23,-78,52\n", "line 2: the place may be at -0,23 and -78,52"),
        (
            CLEAN.replace("lon\n", "lon,note\n").replace("17.08", "17,08"),
            "line 4: the place may be at -22.56 and 17,08",
        ),
        ('name,lat,lon\n"Paris,48.85,2.35\n"Rome",41.9,12.5\n', "line 2: a quoted cell runs over"),
        (b"PK\x03\x04\x00\x00", "damaged workbook or archive"),
        (b"\xd0\xcf\x11\xe0\x00\x00", "not a text file"),
        ("name;x;y\nA;1,234;5.678\nB;1;2\n", "line 2: the x 1,234 may have decimals or thousands"),
        ("name,x,y\nA,1,2\nB,inf,2\n", "line 3: the x 'inf' is not a number"),
        (CLEAN + "A,1°75′,4\n", "line 6: the latitude 1°75′ has 60 or more minutes"),
        (workbook(cities=[["Title"], [], *ROWS, ["A", None, 4]]), "sheet cities, row 8: the latitude '' is not"),
        (workbook(old=ROWS, new=ROWS), "places on the sheets old, new"),
        (workbook(cities=ROWS)[:-200], "damaged workbook"),
        (geojson(ROWS).replace('"Point"', '"LineString"', 1), "feature 1: it is a LineString"),
        (geojson(ROWS).replace("18.78", "null"), "feature 2: the latitude 'None' is not"),
        (geojson(ROWS)[:-9], "not whole GeoJSON"),
        (geonames(ROWS) + "5\tCut short\n", "line 5: it has 2 cells"),
    ],
    ids=lambda value: repr(value)[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "rows", ["A,50,7,1000\n", "A,50,7,1\nB,10,-20,2\n", "A,50,7,\n", "A,50,7,12\nB,1.5,2.5,30\n", "A,50.0,7.0,12\n"]
)
def test_whole_degrees_before_a_column_of_numbers_are_read_as_they_stand(tmp_path, rows):
    assert read_places(written(tmp_path, "name,lat,lon,height\n" + rows)).values[0].tolist() == ["A", 50, 7]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", "Kraków Wrocław Łódź Poznań Gdańsk Białystok Częstochowa Toruń"),
        ("cp1251", "Москва Новосибирск Екатеринбург Казань Самара Омск Воронеж"),
        ("cp1252", "Köln München Málaga Besançon Göteborg Évora"),
        ("cp1253", "Αθήνα Θεσσαλονίκη Πάτρα Ηράκλειο Λάρισα Βόλος"),
        ("cp1254", "İstanbul İzmir Şanlıurfa Diyarbakır Eskişehir Muğla"),
        ("cp932", "東京 横浜 大阪 名古屋 さいたま 札幌 福岡 いわき"),
    ],
)
def test_names_are_read_as_typed_in_any_windows_code_page(tmp_path, encoding, names):
    text = "name,lat,lon\n" + "".join(f"{name},5{i}.25,1{i}.5\n" for i, name in enumerate(names.split()))
    assert read(tmp_path, text.encode(encoding)).cities.name.tolist() == names.split()


@pytest.mark.parametrize(
    ("raw", "encoding", "shown"),
    [
        ("name,lat,lon\nForlì,44.2,12\nSalò,45.6,10.5\nNardò,40.2,18\n".encode("cp1252"), "cp1252", "Forlì"),
        ("name,lat,lon\nKöln,50.9,7\nMálaga,36.7,-4.4\nZ".encode() + b"\xfcrich,47.4,8.5\n", "", "Köln"),
        ("name,lat,lon\nМосква,55.8,37.6\nКазань,55.8,49.1\nZ".encode() + b"\xfcrich,47.4,8.5\n", "", "Москва"),
    ],
)
def test_an_unclear_encoding_shows_the_right_reading_and_asks(tmp_path, raw, encoding, shown):
    for content in raw, zipped({"places.csv": raw}):
        with pytest.raises(InputError, match=f"unclear: line 2 .*{shown}.*--encoding"):
            read(tmp_path, content)
        if encoding:
            assert read_world(written(tmp_path, content), encoding=encoding)["name"][0] == shown


def test_a_column_that_the_user_names_settles_an_unclear_encoding(tmp_path):
    rows = "".join(f"Halt {n};50,9{n};6,9{n}\n" for n in range(60))
    file = written(tmp_path, f"Haltestellen in Köln\n\nOrt;Breite;Länge\n{rows}Rösrath;50,9;7,2".encode("cp1252"))
    assert read_world(file, columns="lat=Breite,lon=Länge")["name"][-1] == "Rösrath"


def test_big5_is_read_and_a_given_encoding_is_obeyed_or_refused(tmp_path):
    names = ["臺北市", "高雄市", "臺中市", "新竹市", "基隆市"]
    text = "name,lat,lon\n" + "".join(f"{name},2{i}.5,121.5\n" for i, name in enumerate(names))
    assert read(tmp_path, text.encode("big5"))["name"].tolist() == names
    assert read_world(written(tmp_path, text.encode("utf-8-sig")), encoding="utf-8")["name"].tolist() == names
    for encoding in "ascii", "utf-9", "base64":
        with pytest.raises(InputError, match=f"cannot be read as {encoding}"):
            read_world(written(tmp_path, text), encoding=encoding)


def test_an_accent_far_into_a_file_is_read(tmp_path):
    text = "name,lat,lon\n" + "A place with a long and plain name,1.5,2.5\n" * 8000 + "Köln,50.93,6.95\n"
    for encoding in "utf-8", "cp1252":
        assert read_places(written(tmp_path, text.encode(encoding))).name.iloc[-1] == "Köln"


@pytest.mark.parametrize(
    "place",
    [
        "33 52 12 S,151 12 36 E",
        "33:52:12S,151:12:36E",
        "33°52.2 S,151°12.6 E",
        "S 33 52.2,E151°12.6'",
        "-33:52.2,151 12 36",
        "33-52-12S,151-12-36.0E",
        "33° 52' 12'' S,151°12′36",
    ],
)
def test_minutes_and_seconds_are_read_however_they_are_marked(tmp_path, place):
    assert read_places(written(tmp_path, f"name,lat,lon\nA,{place}\n")).values[0].tolist() == ["A", -33.87, 151.21]


@given(st.floats(0.1, 200), st.floats(0.05, 0.95), st.booleans())
def test_places_that_straddle_the_date_line_keep_their_order_and_spacing(tmp_path_factory, span, share, to_360):
    east = (180 + span * (np.linspace(0, 1, 15) - share)).round(6)
    lon = east % 360 if to_360 else (east + 180) % 360 - 180
    world = read(tmp_path_factory.getbasetemp(), "lon,lat\n" + "".join(f"{x:.6f},-17\n" for x in lon))
    x = world.xy[:, 0]
    assert np.ptp(x) >= 100 and np.allclose(np.diff(x), np.ptp(x) / 14, atol=1.1)
    assert np.allclose((world.cities.lon - east + 1) % 360, 1) and world.cities.lon.abs().max() <= 180


def test_a_file_of_the_whole_world_keeps_the_papers_grid(tmp_path):
    assert (read(tmp_path, (world := real_world()).to_csv()).xy == world.xy).all()


def test_what_is_refused_as_doubtful_can_be_asked_for(tmp_path):
    assert read(tmp_path, SOLID).latent.shape == (2, 3)
    assert read(tmp_path, SOLID, "x=x,y=y").cities.name.tolist() == ["A", "B"]
    assert len(read(tmp_path, SOLID.replace("6\n", "3\n"))) == 2  # z is the same for all
    assert read(tmp_path, SWAPPED, "lat=lat,lon=lon").cities.lat.tolist() == [45.4]
    lattice = "lat,lon\n" + "".join(f"{i // 5},{i % 5}\n" for i in range(25))
    assert len(read(tmp_path, lattice)) == 25  # one of which is at 0, 0


def test_repeated_names_and_sheets_are_kept(tmp_path):
    world = read(tmp_path, CLEAN + "Nan,18.78,100.78\n")
    assert len(set(world.ids)) == 5


def test_an_option_names_the_columns_and_the_sheet(tmp_path):
    rows = [["lat", "Land", "Ort", "Breite", "Länge"], *([0, "Erde", *row] for row in ROWS[1:])]
    content, clean = workbook(old=rows[:2], new=rows), read(tmp_path, CLEAN).fingerprint()
    assert read(tmp_path, content, "name=ort, lat=Breite, lon=Länge, sheet=new").fingerprint() == clean
    named = {"lat": "Breite", "lon": "Länge", "sheet": "new"}
    assert set(read(tmp_path, content, named | {"region": "Land"}).regions) == {"Erde"}
    with pytest.raises(InputError, match="no column called 'Stadt'"):
        read(tmp_path, content, named | {"name": "Stadt"})


def test_of_two_columns_that_differ_by_case_either_can_be_named(tmp_path):
    for title, name in ("name", "Köln"), ("NAME", "COLOGNE"):
        assert read(tmp_path, "name,lat,lon,NAME\nKöln,51,7,COLOGNE\n", {"name": title}).cities.name[0] == name


def test_a_cell_merged_down_a_column_belongs_to_each_of_its_rows(tmp_path):
    book = Workbook()
    for row, region in zip([ROWS[0], [None] * 3, *ROWS[1:]], ["region", None, "Old", None, None, None]):
        book.active.append([*row, region])
    for cells in "A1:A2", "B1:B2", "C1:C2", "D1:D2", "D3:D5":
        book.active.merge_cells(cells)
    book.save(saved := io.BytesIO())
    assert read(tmp_path, saved.getvalue()).regions.tolist() == ["Old", "Old", "Old", "No region"]


@pytest.mark.parametrize(("lon", "lat"), [(6.96, 50.94), (180, -16.8), (15.6, 78.2)])
def test_a_town_fills_the_grid_in_its_true_proportions(tmp_path, lon, lat):
    places = np.random.default_rng(0).normal([lon, lat], [0.02, 0.01], (100, 2))
    world = read(tmp_path, "lon,lat\n" + "".join(f"{(x + 180) % 360 - 180},{y}\n" for x, y in places))
    assert len(np.unique(world.xy, axis=0)) == 100 and len(set(world.regions)) >= 6
    truth = haversine_distances(np.radians(places[:, ::-1]))[np.triu_indices(100, 1)]
    assert np.allclose(pdist(world.xy), truth * pdist(world.xy).sum() / truth.sum(), rtol=0.005, atol=1.5)
    assert np.abs(add_atlantis(world).xy).max() <= 1800
    assert read(tmp_path, world.to_csv()).fingerprint() == world.fingerprint()


def test_a_town_that_an_outlier_keeps_small_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="share 2 points"):
        read(tmp_path, "name,lat,lon\nfar,-40,-100\n" + "".join(f"p{i},50.00{i},7.00{i}\n" for i in range(9)))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 0), (1e3, 5e6)])
def test_a_plane_keeps_its_shape_in_any_unit_and_with_either_decimal_mark(tmp_path, scale, offset):
    places = np.random.default_rng(0).integers(-800, 800, (50, 2))
    clean = "name,x,y\n" + "".join(f"p,{x:.6f},{y:.6f}\n" for x, y in places * scale + offset)
    world = read(tmp_path, clean)
    assert np.allclose(pdist(world.xy), pdist(places), atol=1.5) and (scale != 1 or (world.xy == places).all())
    assert read(tmp_path, clean.replace(",", ";").replace(".", ",")).fingerprint() == world.fingerprint()


@given(
    st.lists(st.text("'\"=+-@,;<$ aé東", min_size=1, max_size=6).map(str.strip).filter(bool), min_size=4, max_size=4)
)
def test_any_names_survive_being_saved(tmp_path_factory, names):
    folder = tmp_path_factory.getbasetemp()
    world = read(folder, CLEAN)
    saved = Plane(world.cities.assign(name=names)).to_csv()
    assert read(folder, saved).cities.name.tolist() == names
    assert not any(row["name"].startswith(tuple("=+-@")) for row in csv.DictReader(io.StringIO(saved)))


def test_a_large_world_gets_longer_ids_up_to_a_limit(tmp_path, monkeypatch):
    content = "name,lat,lon\n" + "".join(f"p{i},{i % 90},{i // 90}\n" for i in range(9000))
    world = add_atlantis(read(tmp_path, content))
    assert len(set(world.ids)) == 9100 and len(world.label(0)) == len("c_12345")
    monkeypatch.setattr(_sheets, "MAX_ROWS", 8999)
    with pytest.raises(InputError, match="limit of 8,999 rows"):
        read(tmp_path, content)
    monkeypatch.setattr(_sheets, "MAX_ROWS", 3)
    for content in geojson(ROWS), workbook(cities=ROWS), geonames(ROWS):
        with pytest.raises(InputError, match="limit of 3 rows"):
            read(tmp_path, content)
    monkeypatch.setattr(_sheets, "MAX_BYTES", 10**6)
    with pytest.raises(InputError, match="limit of 1 MB"):
        read(tmp_path, zipped({"cities.csv": CLEAN + " " * 10**6}))
