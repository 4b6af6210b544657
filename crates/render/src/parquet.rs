//! One Parquet table. Every column may hold nulls.

use std::io::{self, Write};
use std::sync::Arc;

use coreglass_model::table::Cell;
use coreglass_model::text::printable;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;

/// A group of rows is written once it holds about this much.
const GROUP_BYTES: usize = 32 << 20;

/// A column's type. It is given, as a column of nulls must have the type that it has in other files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// UTF-8.
    Text,
    /// 64 bits, signed.
    Integer,
    /// A double.
    Fraction,
    /// From nanoseconds since 1970, kept to the microsecond, as Spark reads nothing finer.
    Time,
}

/// Writes one file.
pub struct Writer<W: Write + Send> {
    file: SerializedFileWriter<W>,
    columns: Vec<(Type, Vec<Cell>)>,
    held_bytes: usize,
}

impl<W: Write + Send> Writer<W> {
    /// The names must be plain words.
    pub fn new(out: W, columns: &[(&str, Type)]) -> io::Result<Self> {
        let field = |(name, sort): &(&str, Type)| match sort {
            Type::Text => format!("optional binary {name} (STRING);"),
            Type::Integer => format!("optional int64 {name};"),
            Type::Fraction => format!("optional double {name};"),
            Type::Time => format!("optional int64 {name} (TIMESTAMP(MICROS,true));"),
        };
        let fields = String::from_iter(columns.iter().map(field));
        let schema = parse_message_type(&format!("message coreglass {{ {fields} }}"))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        Ok(Self {
            file: SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?,
            columns: columns.iter().map(|&(_, sort)| (sort, Vec::new())).collect(),
            held_bytes: 0,
        })
    }

    /// Adds a row, which has a cell for each column.
    pub fn push(&mut self, row: impl IntoIterator<Item = Cell>) -> io::Result<()> {
        for ((_, cells), cell) in self.columns.iter_mut().zip(row) {
            self.held_bytes +=
                size_of::<Cell>() + if let Cell::Text(text) = &cell { text.len() } else { 0 };
            cells.push(cell);
        }
        if self.held_bytes >= GROUP_BYTES { Ok(self.write_group()?) } else { Ok(()) }
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (sort, cells) in &mut self.columns {
            let Some(column) = group.next_column()? else { break };
            let cells = std::mem::take(cells);
            match sort {
                Type::Text => write::<ByteArrayType>(column, cells, text),
                Type::Integer => write::<Int64Type>(column, cells, integer),
                Type::Fraction => write::<DoubleType>(column, cells, |cell| cell.number()),
                Type::Time => write::<Int64Type>(column, cells, |cell| Some(integer(cell)? / 1000)),
            }?;
        }
        self.held_bytes = 0;
        group.close().map(drop)
    }

    /// Writes what is left, and the footer.
    pub fn finish(mut self) -> io::Result<()> {
        if self.held_bytes > 0 {
            self.write_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }
}

fn write<T: DataType>(
    mut column: SerializedColumnWriter,
    cells: Vec<Cell>,
    convert: impl Fn(Cell) -> Option<T::T>,
) -> Result<()> {
    let values = Vec::from_iter(cells.into_iter().map(convert));
    let present = Vec::from_iter(values.iter().map(|value| i16::from(value.is_some())));
    column.typed::<T>().write_batch(
        &Vec::from_iter(values.into_iter().flatten()),
        Some(&present),
        None,
    )?;
    column.close()
}

fn text(cell: Cell) -> Option<ByteArray> {
    match cell {
        Cell::Text(text) => Some(printable(&text).as_ref().into()),
        Cell::Stack(names) => Some(crate::folded::join(&names).as_str().into()),
        _ => None,
    }
}

/// Only a hash has its top bit set, and that may as well be negative.
fn integer(cell: Cell) -> Option<i64> {
    match cell {
        Cell::Count(number) | Cell::Nanoseconds(number) | Cell::Bytes(number) => {
            Some(number as i64)
        }
        Cell::Id(id) => Some(id.into()),
        _ => None,
    }
}
