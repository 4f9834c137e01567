// Calls an op's Python kernel directly, whenever the dispatcher would do nothing but reach that kernel.
//
// It is native because the questions to ask are loads from a TensorImpl or a thread-local. Asked from Python, each
// costs 30 to 200 ns, and together nearly what the dispatcher does.

#include <Python.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::TensorImpl;
using Tensors = c10::SmallVector<TensorImpl*, 16>;

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Decref>;

Ref share(PyObject* object) { return Ref(Py_XNewRef(object)); }

// Set by `start`, and kept for the life of the process.
struct {
  PyTypeObject *tensor, *parameter, *size, *dtype, *device;
  PyObject* set_eval_frame;
  Py_ssize_t impl_offset;
} torch;

TensorImpl* impl_of(PyObject* tensor) {
  return *reinterpret_cast<TensorImpl**>(reinterpret_cast<char*>(tensor) + torch.impl_offset);
}

// In the order of `_SCALARS` in schemas.py.
enum class Scalar { Tensor, Int, Float, Number, Bool, String, Dtype, Device };

struct Type {
  Scalar scalar;
  int is_optional, is_list, has_optional_items;
};

struct Argument {
  Type type;
  Ref name, fallback;
  int is_mutated;
};

struct Route {
  uint64_t harmless_keys;
  Ref kernel, finish, apply;
};

// An entry of the op's dispatch table. Registering a kernel, from Python or from C++, changes its bytes.
struct TableEntry {
  const c10::KernelFunction* current;
  char seen[sizeof(c10::KernelFunction)];

  bool is_unchanged() const { return std::memcmp(current, seen, sizeof seen) == 0; }
};

struct Op {
  Ref owner;
  std::vector<Argument> arguments;
  std::vector<Type> returns;
  Py_ssize_t positional_count;
  int body_counts_versions;
  std::vector<Route> routes;
  std::vector<TableEntry> table; // the entries that the routes depend on
  bool has_routes = false;

  Py_ssize_t place_of(PyObject* name) const {
    for (const bool is_interned : {true, false}) {
      for (size_t at = 0; at < arguments.size(); at++) {
        PyObject* known = arguments[at].name.get();
        if (is_interned ? known == name : PyUnicode_Compare(known, name) == 0) return at;
      }
    }
    return -1;
  }

  void forget_routes() {
    has_routes = false;
    std::vector<Route>().swap(routes);
  }
};

bool is_small_int(PyObject* value) {
  if (!PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow && number > -(1LL << 62); // a SymInt keeps the range below for pointers
}

// The `converted` functions give what the dispatcher would hand on, or null for a value that is left to it.
Ref converted_scalar(Scalar scalar, PyObject* value, Tensors& tensors) {
  PyTypeObject* type = Py_TYPE(value);
  bool is_exact = false;
  switch (scalar) {
    case Scalar::Tensor:
      is_exact = type == torch.tensor || type == torch.parameter;
      if (is_exact) tensors.push_back(impl_of(value));
      break;
    case Scalar::Float:
      if (is_small_int(value)) return Ref(PyNumber_Float(value));
      is_exact = PyFloat_CheckExact(value);
      break;
    case Scalar::Int: is_exact = is_small_int(value); break;
    case Scalar::Number: is_exact = PyFloat_CheckExact(value) || PyBool_Check(value) || is_small_int(value); break;
    case Scalar::Bool: is_exact = PyBool_Check(value); break;
    case Scalar::String: is_exact = PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value); break;
    case Scalar::Dtype: is_exact = type == torch.dtype; break;
    case Scalar::Device: is_exact = type == torch.device; break;
  }
  return is_exact ? share(value) : nullptr;
}

Ref converted(const Type& type, PyObject* value, Tensors& tensors) {
  if (type.is_optional && value == Py_None) return share(value);
  if (!type.is_list) return converted_scalar(type.scalar, value, tensors);
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value) && Py_TYPE(value) != torch.size) return nullptr;
  Ref list(PySequence_List(value));
  for (Py_ssize_t at = 0; list && at < PyList_GET_SIZE(list.get()); at++) {
    Ref item = converted({type.scalar, type.has_optional_items, 0, 0}, PyList_GET_ITEM(list.get(), at), tensors);
    if (!item) return nullptr;
    PyList_SetItem(list.get(), at, item.release());
  }
  return list;
}

Ref converted_result(const Op& op, PyObject* result, Tensors& outputs) {
  const Py_ssize_t count = op.returns.size();
  if (count == 0) return result == Py_None ? share(result) : nullptr;
  if (count == 1) return converted(op.returns[0], result, outputs);
  if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != count) return nullptr;
  Ref tuple(PyTuple_New(count));
  for (Py_ssize_t at = 0; tuple && at < count; at++) {
    Ref item = converted(op.returns[at], PyTuple_GET_ITEM(result, at), outputs);
    if (!item) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), at, item.release());
  }
  return tuple;
}

bool have_own_storage(const Tensors& outputs, const Tensors& inputs) {
  for (size_t at = 0; at < outputs.size(); at++) {
    const c10::Storage& storage = outputs[at]->unsafe_storage();
    if (!storage) return false;
    auto shares = [&](TensorImpl* other) { return storage.is_alias_of(other->unsafe_storage()); };
    if (std::any_of(inputs.begin(), inputs.end(), shares)) return false;
    if (std::any_of(outputs.begin(), outputs.begin() + at, shares)) return false;
  }
  return true;
}

// As IValues compare: 1 and 1.0 differ.
bool is_default(const Argument& argument, PyObject* value) {
  PyObject* fallback = argument.fallback.get();
  return fallback && Py_TYPE(value) == Py_TYPE(fallback) && PyObject_RichCompareBool(value, fallback, Py_EQ) > 0;
}

// One call's arguments, in the schema's order.
struct Bound {
  c10::SmallVector<PyObject*, 16> values;
  c10::SmallVector<Ref, 16> owned;
  Tensors tensors, mutated;
  Py_ssize_t positional_count;
  Ref keywords;

  bool bind(const Op& op, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
    if (count > op.positional_count) return false;
    values.assign(args, args + count);
    values.resize(op.arguments.size(), nullptr);
    for (Py_ssize_t given = 0; keywords && given < PyTuple_GET_SIZE(keywords); given++) {
      PyObject* name = PyTuple_GET_ITEM(keywords, given);
      const Py_ssize_t at = op.place_of(name);
      if (at < count) return false;
      values[at] = args[count + given];
    }
    for (size_t at = 0; at < values.size(); at++) {
      const Argument& argument = op.arguments[at];
      PyObject* value = values[at] ? values[at] : argument.fallback.get();
      const size_t before = tensors.size();
      if (!value || !(values[at] = owned.emplace_back(converted(argument.type, value, tensors)).get())) return false;
      if (argument.is_mutated) mutated.append(tensors.begin() + before, tensors.end());
    }
    return !tensors.empty();
  }

  // The dispatcher leaves out the keywords and the last positional arguments that equal their defaults, so that a
  // kernel's own defaults apply.
  bool leave_out_defaults(const Op& op) {
    positional_count = op.positional_count;
    while (positional_count && is_default(op.arguments[positional_count - 1], values[positional_count - 1])) {
      positional_count--;
    }
    c10::SmallVector<PyObject*, 16> names;
    for (size_t at = op.positional_count; at < values.size(); at++) {
      if (is_default(op.arguments[at], values[at])) continue;
      values[positional_count + names.size()] = values[at];
      names.push_back(op.arguments[at].name.get());
    }
    values.resize(positional_count + names.size());
    if (names.empty()) return true;
    keywords.reset(PyTuple_New(names.size()));
    for (size_t at = 0; keywords && at < names.size(); at++) PyTuple_SET_ITEM(keywords.get(), at, Py_NewRef(names[at]));
    return bool(keywords);
  }
};

bool refresh_routes(Op& op) {
  if (op.has_routes && std::all_of(op.table.begin(), op.table.end(), std::mem_fn(&TableEntry::is_unchanged))) {
    return true;
  }
  op.forget_routes();
  op.has_routes = true; // first, since another thread may forget the routes while Python runs
  for (TableEntry& entry : op.table) std::memcpy(entry.seen, entry.current, sizeof entry.seen);
  const Ref found(PyObject_CallMethod(op.owner.get(), "routes", nullptr));
  if (!found) {
    op.forget_routes();
    return false;
  }
  std::vector<Route> routes;
  for (Py_ssize_t at = 0; at < PyList_Size(found.get()); at++) {
    unsigned long long keys;
    PyObject *kernel, *finish, *apply;
    if (!PyArg_ParseTuple(PyList_GET_ITEM(found.get(), at), "KOOO", &keys, &kernel, &finish, &apply)) return false;
    routes.push_back({keys, share(kernel), share(finish), share(apply)});
  }
  op.routes.swap(routes);
  return true;
}

// Null with no exception set if the call needs the dispatcher.
PyObject* try_directly(Op& op, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  Bound bound;
  if (!bound.bind(op, args, count, keywords) || at::impl::torch_function_mode_enabled() || at::hasCallbacks()) {
    return nullptr;
  }
  // The keys that the dispatcher would compute. Modes, functorch, autocast and tracing are all among the thread's.
  const auto local = c10::impl::tls_local_dispatch_key_set();
  DispatchKeySet keys = local.included_;
  bool wants_grad = false;
  for (TensorImpl* tensor : bound.tensors) {
    keys = keys | tensor->key_set();
    wants_grad |= tensor->requires_grad();
  }
  keys = keys - local.excluded_;
  const bool sees_autograd = keys.has(DispatchKey::AutogradFunctionality);
  if (!refresh_routes(op)) return nullptr;
  auto route = std::find_if(op.routes.begin(), op.routes.end(), [&](const Route& route) {
    return (keys.raw_repr() & ~route.harmless_keys) == 0;
  });
  if (route == op.routes.end() || route->kernel.get() == Py_None) return nullptr;
  if (!bound.leave_out_defaults(op)) return nullptr;
  if (wants_grad && sees_autograd && c10::GradMode::is_enabled()) {
    const Ref apply = share(route->apply.get()); // its forward comes back here, with grad mode off
    if (apply.get() == Py_None) return nullptr;
    return PyObject_Vectorcall(apply.get(), bound.values.data(), bound.positional_count, nullptr);
  }
  const Ref kernel = share(route->kernel.get()), finish = share(route->finish.get()); // the body may change the routes

  // What torch's Autograd and ADInplaceOrView kernels for a custom op do.
  DispatchKeySet hidden = sees_autograd ? c10::autograd_dispatch_keyset : DispatchKeySet();
  if (keys.has(DispatchKey::ADInplaceOrView)) {
    for (TensorImpl* tensor : bound.mutated) {
      if (!tensor->is_inference()) tensor->bump_version();
    }
    if (!op.body_counts_versions) hidden = c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  }
  const c10::impl::ExcludeDispatchKeyGuard guard(hidden);
  PyObject* names = bound.keywords.get();
  const Ref result(PyObject_Vectorcall(kernel.get(), bound.values.data(), bound.positional_count, names));
  if (!result) return nullptr;
  Tensors outputs;
  Ref plain = converted_result(op, result.get(), outputs);
  if (plain && have_own_storage(outputs, bound.tensors)) return plain.release();
  if (PyErr_Occurred()) return nullptr;
  bound.values.insert(bound.values.begin(), result.get());
  return PyObject_Vectorcall(finish.get(), bound.values.data(), bound.positional_count + 1, names);
}

Op& op_in(PyObject* capsule) { return *static_cast<Op*>(PyCapsule_GetPointer(capsule, nullptr)); }

// Dynamo would otherwise trace the kernel, when the caller is a frame that it skipped.
class WithoutDynamo {
  const Ref earlier_{PyObject_CallOneArg(torch.set_eval_frame, Py_None)};

 public:
  ~WithoutDynamo() {
    if (!earlier_ || earlier_.get() == Py_None) return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallOneArg(torch.set_eval_frame, earlier_.get()));
    PyErr_Restore(type, error, traceback);
  }
};

PyObject* call(PyObject* capsule, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  Op& op = op_in(capsule);
  try {
    const WithoutDynamo suspended;
    PyObject* result = try_directly(op, args, count, keywords);
    if (result || PyErr_Occurred()) return result;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  const Ref dispatch(PyObject_GetAttrString(op.owner.get(), "dispatch"));
  return dispatch ? PyObject_Vectorcall(dispatch.get(), args, count, keywords) : nullptr;
}

bool read_type(PyObject* described, Type& type) {
  return PyArg_ParseTuple(described, "ippp", &type.scalar, &type.is_optional, &type.is_list, &type.has_optional_items);
}

PyObject* make(PyObject*, PyObject* args) {
  auto op = std::make_unique<Op>();
  PyObject *owner, *arguments, *returns;
  if (!PyArg_ParseTuple(args, "OO!nO!p", &owner, &PyList_Type, &arguments, &op->positional_count, &PyList_Type,
                        &returns, &op->body_counts_versions)) {
    return nullptr;
  }
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(arguments); at++) {
    Argument& argument = op->arguments.emplace_back();
    PyObject *name, *type, *fallback = nullptr;
    if (!PyArg_ParseTuple(PyList_GET_ITEM(arguments, at), "UOp|O", &name, &type, &argument.is_mutated, &fallback) ||
        !read_type(type, argument.type)) {
      return nullptr;
    }
    argument.name = share(name);
    argument.fallback = share(fallback);
  }
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(returns); at++) {
    if (!read_type(PyList_GET_ITEM(returns, at), op->returns.emplace_back())) return nullptr;
  }
  op->owner = share(owner);
  const Ref capsule(PyCapsule_New(op.get(), nullptr, [](PyObject* capsule) { delete &op_in(capsule); }));
  if (!capsule) return nullptr;
  op.release();
  static PyMethodDef method{"fast_call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL | METH_KEYWORDS, nullptr};
  return PyCFunction_New(&method, capsule.get());
}

PyObject* forget_routes(PyObject*, PyObject* function) {
  op_in(PyCFunction_GET_SELF(function)).forget_routes();
  Py_RETURN_NONE;
}

// Takes the op's function, name, overload name and a list of dispatch keys. The table has no public accessor.
PyObject* watch_table(PyObject*, PyObject* args) {
  PyObject *function, *keys;
  const char *name, *overload;
  if (!PyArg_ParseTuple(args, "OssO!", &function, &name, &overload, &PyList_Type, &keys)) return nullptr;
  Op& op = op_in(PyCFunction_GET_SELF(function));
  op.table.clear();
  op.forget_routes();
  const auto handle = c10::Dispatcher::singleton().findSchema({name, overload});
  for (Py_ssize_t at = 0; handle && at < PyList_GET_SIZE(keys); at++) {
    const auto key = static_cast<DispatchKey>(PyLong_AsLong(PyList_GET_ITEM(keys, at)));
    op.table.push_back({&handle->operatorDef_->op.dispatchTable_[c10::getDispatchTableIndexForDispatchKey(key)]});
  }
  Py_RETURN_NONE;
}

// torch's header for its Python tensor takes several times as long to compile as all of this. So the place of the
// TensorImpl within that object is found from an example.
PyObject* start(PyObject*, PyObject* args) {
  PyObject* example;
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "OOOOOOOK", &torch.tensor, &torch.parameter, &torch.size, &torch.dtype, &torch.device,
                        &torch.set_eval_frame, &example, &address)) {
    return nullptr;
  }
  Py_INCREF(args);
  const Py_ssize_t word = sizeof(void*), first = sizeof(PyObject);
  for (torch.impl_offset = first; torch.impl_offset <= first + word; torch.impl_offset += word) {
    if (reinterpret_cast<uintptr_t>(impl_of(example)) == address) Py_RETURN_NONE;
  }
  return PyErr_Format(PyExc_RuntimeError, "torch.Tensor does not begin with its TensorImpl");
}

PyMethodDef functions[] = {
    {"start", start, METH_VARARGS, nullptr},
    {"make", make, METH_VARARGS, nullptr},
    {"forget_routes", forget_routes, METH_O, nullptr},
    {"watch_table", watch_table, METH_VARARGS, nullptr},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast_call", nullptr, -1, functions};

} // namespace

PyMODINIT_FUNC PyInit_fast_call() { return PyModule_Create(&module); }
