from web.generate_api_types import OUTPUT_PATH, generate_source


def test_generated_typescript_matches_the_structs():
    assert OUTPUT_PATH.read_text() == generate_source(), "run `npm --prefix web run generate`"
