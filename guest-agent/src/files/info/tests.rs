use lamina_proto::Reason;

use super::*;

#[test]
fn pages_cover_a_folder_once_and_in_order() {
    let folder = tempfile::tempdir().unwrap();
    for name in [&b"b"[..], b"\xff", b"a", b"\xfe", b"B", b"c"] {
        fs::write(folder.path().join(OsString::from_vec(name.into())), "").unwrap();
    }
    for (size, pages) in [(1, 6), (4, 2), (6, 1), (0, 1)] {
        let (mut names, mut token) = (String::new(), String::new());
        for page in 1..=pages {
            let response = list(folder.path(), size, &token).unwrap();
            names.extend(response.files.into_iter().map(|file| file.name));
            token = response.next_page_token;
            assert_eq!(token.is_empty(), page == pages);
        }
        assert_eq!(names, "Babc\u{fffd}\u{fffd}");
    }
    assert_eq!(list(folder.path(), 0, "not a token").unwrap_err().reason(), Reason::InvalidRequest);
}
