//! The checksum of a record in the database. SQLite has none of its own.

use rusqlite::{Connection, Row, ffi, functions::FunctionFlags, types::ValueRef};

/// It covers the types and lengths too, so a record that is cut up differently has another.
pub(super) fn checksum<'a>(values: impl IntoIterator<Item = ValueRef<'a>>) -> i64 {
    // One long piece is summed much faster than many short ones.
    let mut encoded = Vec::with_capacity(512);
    for value in values {
        let (kind, number, bytes): (u8, i64, &[u8]) = match value {
            ValueRef::Null => (0, 0, &[]),
            ValueRef::Integer(number) => (1, number, &[]),
            ValueRef::Real(number) => (2, number.to_bits().cast_signed(), &[]),
            ValueRef::Text(bytes) => (3, bytes.len() as i64, bytes),
            ValueRef::Blob(bytes) => (4, bytes.len() as i64, bytes),
        };
        encoded.push(kind);
        encoded.extend_from_slice(&number.to_le_bytes());
        encoded.extend_from_slice(bytes);
    }
    crc32fast::hash(&encoded).into()
}

/// Gives the schema its function `checksum`.
pub(super) fn define_checksum(connection: &Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    connection.create_scalar_function("checksum", -1, flags, |arguments| {
        Ok(checksum((0..arguments.len()).map(|index| arguments.get_raw(index))))
    })
}

/// Checks a row that starts with all the columns of a table.
pub(super) fn verify(row: &Row<'_>) -> rusqlite::Result<()> {
    let column = row.as_ref().column_index("checksum")?;
    let covered = (0..column).map(|index| row.get_ref(index).unwrap_or(ValueRef::Null));
    if row.get_ref(column)? == ValueRef::Integer(checksum(covered)) {
        Ok(())
    } else {
        Err(corrupt("a record does not match its checksum"))
    }
}

/// Damage that the store's own rules have found, as SQLite would report it.
pub(super) fn corrupt(how: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(how.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores hold these sums. The value is zlib's CRC-32 of the same bytes.
    #[test]
    fn the_checksum_is_part_of_the_format() {
        let values =
            [ValueRef::Null, ValueRef::Integer(-2), ValueRef::Text(b"A"), ValueRef::Blob(b"id")];
        assert_eq!(checksum(values), 3_263_009_167);
    }
}
