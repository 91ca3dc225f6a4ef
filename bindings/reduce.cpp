#include "tapconv/reduce.h"

#include "module.h"

namespace tapconv::python {
namespace {

/// A table's rows, its weights and whether it scatters.
using TableFields = std::tuple<Tensor, std::optional<Tensor>, bool>;
using LinksFields = std::variant<TableFields, Map>;

Links to_links(const LinksFields& links) {
  if (const Map* map = std::get_if<Map>(&links)) return *map;
  const auto& [rows, weights, scatters] = std::get<TableFields>(links);
  return RowTable{to_view(rows, "rows"), weights ? to_optional_view(*weights, "weights") : std::nullopt, scatters};
}

}  // namespace

void bind_reduce(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("mean", Reduction::kMean)
      .value("max", Reduction::kMax);

  const auto bind = [&](const char* name, auto operation) {
    module.def(
        name,
        [=](const LinksFields& links, Reduction reduction, const Tensor& operand, const Tensor& result,
            const Tensor& counts_or_argmax) {
          const View view = to_view(operand, "features");
          run(view.device, operation, to_links(links), reduction, view, to_view(result, "result"),
              to_optional_view(counts_or_argmax, "counts_or_argmax"));
        },
        "links"_a, "reduction"_a, "operand"_a, "result"_a, "counts_or_argmax"_a.none());
  };
  bind("reduce", reduce);
  bind("reduce_grad", reduce_grad);
}

}  // namespace tapconv::python
